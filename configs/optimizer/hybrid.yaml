# null takes the value that suits the model; a run's config.yaml shows it.
defaults:
  - cmaes
  - _self_

name: hybrid
shift: null            # adam or gd
lr: null
shift_in_paths: null
