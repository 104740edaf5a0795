# The first 4,000 training images of MNIST, with its whole test set.
name: mnist4k
