# A Gaussian mixture for each class. docs/settings.md explains each setting.
defaults:
  - /signatures/softmmp@_here_
