defaults:
  - _self_
  - optimizer: cmaes
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# Name a class or a function that gives a callable with the attribute x0, and perhaps bounds.
# Add its keywords with a plus: +objective.layers=6
objective:
  _target_: null

seed: 0
restarts: 1            # A count of searches at once, auto or ipop.
max_iter: null         # Steps or generations. null is 1,000, or no limit beside another budget.
max_evaluations: null  # For each problem.
max_seconds: null
checkpoint_seconds: 5  # The least time between two checkpoints.

# A dot leaves the choice of the folder to the run.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
