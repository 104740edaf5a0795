# @package _global_
# The setting of Chen, Liu and Jia (2009), with mnist4k standing in for CENPARMI.
# Taken to the letter it ends at chance, as its sigma erases the EM start. paper_softmmp mends that.
defaults:
  - override /data: mnist4k
  - override /model: softmmp

max_iter: 1000

model:
  n_components: autoclass
  covariance: diagonal
  variance_floor: 0.25
  n_restarts: 1
  priors: uniform
  kappa: 10.0
  beta: 0.01
  omega: 0.01
  rival_weight: 0.0
  beta_penalty: 0.0
  start_penalty: 0.0
  damping: 0.0
  scaled_search: false
  keep: last
  patience: null
  validation_fraction: 0.0
  map: plain
  n_distortions: 0

# Whichever optimizer is chosen takes those of these settings that it has.
preset:
  sigma: 0.5
  population: auto
  covariance: full
  constants: paper
  decompose_every: 50
  shift: gd
  lr: 1.0
  adaptive: false
  shift_in_paths: true
