"""Hydra's configs. The defaults of models, features and optimizers come from their constructors."""

from softmmp_torch.runs.config import register

register()
