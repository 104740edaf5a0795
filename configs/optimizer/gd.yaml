# null takes the value that suits the model; a run's config.yaml shows it.
name: gd
lr: null
adaptive: null
