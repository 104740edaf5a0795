# @package _global_
# The example of Utschick and Nossek. Their 194 features are not published, so e-grg stands in.
defaults:
  - override /data: mnist
  - override /model: ecoc

max_iter: 18

data:
  per_class: 2000

model:
  start_code: one_per_class
  n_bits: 10
  network: madaline
  hidden: 5
  code_objective: empirical
  regularization: 0.8
  code_share: 0.75
  epoch_size: 2000
  keep: last
  patience: null
  validation_fraction: 0.0
  n_features: 194
  map: plain
  n_distortions: 0
