"""From scores to answers: calibration, familiarity and thresholds, all fitted on held-out
samples."""
