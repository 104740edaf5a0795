# The 8 x 8 digits that ship with scikit-learn: 1,198 to train on and 599 to test.
name: digits
