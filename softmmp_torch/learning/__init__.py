"""What both classifiers share: the chain, validation folds, the training rounds and the model file."""
