# Name a class of your own, such as the one in examples/own_optimizer.py. Add its keywords with a plus.
name: custom
_target_: softmmp_torch.optim.descent.Adam
