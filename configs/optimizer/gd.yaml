# Gradient descent, Eq. 8.
defaults:
  - /signatures/gd@_here_
