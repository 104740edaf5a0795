# The cmaes package, to check ours against.
defaults:
  - /signatures/cmaes_reference@_here_
