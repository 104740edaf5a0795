"""From a model and data to tables and figures: predictions, evaluations, comparisons and a run's
summary."""
