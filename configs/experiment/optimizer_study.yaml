# @package _global_
# The paper's question, on any data: from one start and with one budget, which optimizer gets furthest?
# No learned map does the work first, and no validation picks the iterate.
# The budget is max_iter, max_evaluations or max_seconds.
defaults:
  - override /model: softmmp

model:
  map: plain
  keep: last
  patience: null
  n_components: 3
  covariance: diagonal
  n_restarts: 1
  check_every: ${oc.select:intervals.${optimizer.name},10}

# A generation of the hybrid has three gradient steps, so it is validated after fewer iterations.
intervals:
  hybrid: 4
