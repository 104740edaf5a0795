# Any class of torch.optim. Add its other keywords with a plus: +optimizer.momentum=0.9
name: torch
_target_: torch.optim.AdamW
lr: null
