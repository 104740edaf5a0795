"""Validation folds, the training loop, and the estimator that both classifiers are."""
