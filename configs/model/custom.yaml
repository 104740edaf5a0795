# @package _global_
# A network of your own, trained end to end under a head. docs/own_network.md is its guide.
defaults:
  - /signatures/custom@model
  - override /optimizer: adam
  - override /features: raw
  - _self_

# Name a class or a function that gives an nn.Module. Add its keywords with a plus: +model.width=12
model:
  _target_: null
