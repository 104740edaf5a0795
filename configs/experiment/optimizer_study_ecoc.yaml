# @package _global_
# optimizer_study for ECOC's networks, behind a fixed code.
defaults:
  - override /model: ecoc

model:
  map: plain
  keep: last
  patience: null
  code: class_means
