"""The scikit-learn estimator that both classifiers are."""
