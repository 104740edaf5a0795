# Every pixel is a feature, so all images must have one size.
defaults:
  - /signatures/raw@_here_
