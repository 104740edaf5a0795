# @package _global_
# The paper's question, on any data: from one start and with one budget, which optimizer gets furthest?
# No learned map does the work first, and no validation picks the iterate.
# The budget is max_iter, max_evaluations or max_seconds.
# experiment_model/ fixes each model's structure.
model:
  map: plain
  keep: last
  patience: null
