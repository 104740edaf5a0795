"""Error-correcting output codes, learned as in Utschick and Nossek's EM method."""

from softmmp_torch.ecoc.designs import make_code

__all__ = ["make_code"]
