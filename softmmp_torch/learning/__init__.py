"""What both classifiers share: validation folds, the training rounds, calibration and the model file."""
