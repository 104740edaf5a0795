# Name a class or a function of your own that gives a torch Dataset, or (X, y).
# Add its keywords with a plus: +data.rows=170
name: custom
_target_: null
test:  # A test set, named in the same way. Without one, a part of the data is held out.
  _target_: null
