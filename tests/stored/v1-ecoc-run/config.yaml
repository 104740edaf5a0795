seed: 0
device: auto
max_iter: 4
checkpoint_seconds: 0
data:
  root: ~/.cache/softmmp
  download: true
  test_fraction: 0.2
  per_class: null
  name: digits.npz
  path: digits.npz
  test_path: null
  label: null
  ignore: []
features:
  name: gradient
  grid: 2
  deslant: true
  distortion: 0.06
  image_shape: null
optimizer:
  name: adam
  lr: 0.01
model:
  name: ecoc
  code: learned
  start_code: class_means
  n_bits: 3
  hidden: 3
  decoding: euclidean
  network: mlp
  code_objective: em
  regularization: 0.8
  flip_threshold: 0.0
  variance: 1.5
  code_share: 0.5
  epoch_size: null
  batch_size: 256
  weight_decay: 1.0e-05
  check_every: 2
  patience: null
  keep: best
  validation_fraction: 0.5
  scaling: auto
  n_features: 4
  n_distortions: 1
