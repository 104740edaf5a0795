# Images become e-grg features. Tables are taken as they are.
name: gradient
grid: 5
deslant: true
distortion: 0.06
clean_paper: true
image_shape: null  # [height, width] reads each row of a table as an image.
