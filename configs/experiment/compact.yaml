# @package _global_
# The paper's model at its plainest: ten principal components, and one Gaussian for each class.
# It fits in seconds. No learned map does the work first, so the optimizer has something to gain.
defaults:
  - override /model: softmmp

model:
  map: plain
  n_features: 10
  n_components: 1
