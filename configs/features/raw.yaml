# Every pixel is a feature, so all images must have one size.
name: raw
