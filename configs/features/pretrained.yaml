# Colour images through a frozen backbone of timm's. It needs the extra `pretrained`.
defaults:
  - /signatures/pretrained@_here_
  - _self_

cache: ~/.cache/softmmp/embeddings
