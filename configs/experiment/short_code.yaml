# @package _global_
# ECOC where its codewords have something to learn: eight bits that start at random, and one
# neuron for each. Bits that no neuron can learn are flipped. model.code=random keeps the start.
defaults:
  - override /model: ecoc

max_iter: 12

model:
  start_code: random
  n_bits: 8
  hidden: 1
  map: plain
  n_features: 20
  n_distortions: 0
  patience: null
