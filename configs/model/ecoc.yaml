# @package _global_
# Small networks behind a learned output code. docs/settings.md explains each setting.
defaults:
  - /signatures/ecoc@model
  - override /optimizer: adam
