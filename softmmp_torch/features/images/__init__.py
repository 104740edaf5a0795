"""Encoders of images: gradient features, raw pixels and pretrained backbones."""
