# @package _global_
# Small networks behind a learned output code. docs/settings.md explains each setting.
defaults:
  - override /optimizer: adam

model:
  name: ecoc
  code: learned          # learned, one_per_class, random, hadamard or a matrix
  start_code: class_means
  n_bits: null
  hidden: 32
  decoding: euclidean    # euclidean, hamming or likelihood
  network: mlp           # or madaline
  code_objective: em     # or empirical
  regularization: 0.8
  flip_threshold: 0.0
  variance: 1.5
  code_share: 0.5
  epoch_size: null
  batch_size: 256
  weight_decay: 1.0e-05
  check_every: 1
  patience: null
  keep: best             # or last
  validation_fraction: 0.2
  class_weight: null
  map: auto
  scaling: auto          # auto, columns or shared
  n_features: 100
  n_distortions: 4
