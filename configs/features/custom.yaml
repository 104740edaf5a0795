# Name a class or a function that gives a transformer, or an nn.Module as a frozen backbone.
# Add its keywords with a plus: +features.n_components=8
name: custom
_target_: null
