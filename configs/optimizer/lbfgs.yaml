# L-BFGS, the gradient step of the hybrid on its own.
defaults:
  - /signatures/lbfgs@_here_
