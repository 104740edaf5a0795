# 7,291 digits from US mail to train on and 2,007 to test.
name: usps
