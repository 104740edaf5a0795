"""The maths of both papers as `torch.nn.Module`s, for use in networks of your own."""

from softmmp_torch.nn.ecoc_head import ECOCHead
from softmmp_torch.nn.mixture import DiagonalMixture
from softmmp_torch.nn.soft_mmp import PseudoProbability, SoftMMPLoss
from softmmp_torch.nn.soft_mmp_head import SoftMMPHead

__all__ = ["DiagonalMixture", "ECOCHead", "PseudoProbability", "SoftMMPHead", "SoftMMPLoss"]
