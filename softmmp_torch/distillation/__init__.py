"""Knowledge distillation (Hinton and others, 2015): from a trained teacher to a small student."""
