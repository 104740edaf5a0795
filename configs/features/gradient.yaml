# Images become e-grg features. Tables are taken as they are.
defaults:
  - /signatures/gradient@_here_
