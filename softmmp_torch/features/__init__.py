"""From images or columns to the vectors that the classifiers see."""
