# 60,000 handwritten digits to train on and 10,000 to test.
name: mnist
