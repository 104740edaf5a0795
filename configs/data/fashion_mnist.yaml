# 60,000 pictures of clothes to train on and 10,000 to test.
name: fashion_mnist
