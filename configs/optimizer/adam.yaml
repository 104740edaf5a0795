# Adam.
defaults:
  - /signatures/adam@_here_
