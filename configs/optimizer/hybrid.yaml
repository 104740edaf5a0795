# CMA-ES with a gradient step of its mean, Eqs. 17 to 21.
defaults:
  - /signatures/hybrid@_here_
