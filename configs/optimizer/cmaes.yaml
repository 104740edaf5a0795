# CMA-ES, Eqs. 9 to 16.
defaults:
  - /signatures/cmaes@_here_
