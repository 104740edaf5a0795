defaults:
  - _self_
  - data: digits
  - features: gradient
  - optimizer: hybrid
  - model: softmmp
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
device: auto           # auto, cpu or cuda[:N]
max_iter: null         # Steps, generations or epochs. null takes the model's default.
max_evaluations: null  # Budgets beside max_iter, which then has no default.
max_seconds: null
checkpoint_seconds: 5  # The least time between two checkpoints.

data:
  root: ~/.cache/softmmp  # Where the named data sets lie, or are downloaded to.
  download: true
  test_fraction: 0.2      # Held out of --data when there is no --test-data.
  max_rows: 100000        # A larger table is streamed, and half so many of its rows are sampled.
  per_class: null         # Train on at most this many samples of each class: the first ones.

# A dot leaves the choice of the folder to the run.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
