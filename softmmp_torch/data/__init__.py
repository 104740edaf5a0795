"""From samples to splits, folds and streams."""
