"""From a config to a run folder, and from a model file to reports and predictions."""
