# @package _global_
# The setting of Chen, Liu and Jia (2009), with the four departures that it needs on our features.
defaults:
  - paper_softmmp_literal
  - _self_

model:
  rival_weight: 1.0     # Eq. 6 never compares two classes, so its fall need not mend a mistake.
  beta_penalty: 0.01    # Else each class sharpens its own beta, and the scores stop being comparable.
  start_penalty: 0.001  # Else mutations make the mixtures drift wherever the loss is flat.

# Smaller steps. The paper has a sigma of 0.5, and gives no step size.
preset:
  sigma: 0.005
  lr: 0.01
  gd:
    lr: 0.1
