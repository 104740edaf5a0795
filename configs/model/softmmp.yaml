# A Gaussian mixture for each class. docs/settings.md explains each setting.
name: softmmp
n_components: auto     # auto, autoclass or a count
covariance: auto       # auto, diagonal or full
variance_floor: auto
n_restarts: auto
priors: empirical      # or uniform
kappa: auto
beta: auto
omega: 0.01
rival_weight: 1.0
beta_penalty: 0.01
start_penalty: 1.0e-05
damping: 0.5
scaled_search: true
data_selection: true
kernel: auto
compile: false
cuda_graph: false
check_every: 20
patience: 40
keep: best             # or last
validation_fraction: 0.2
class_weight: null
map: auto
scaling: auto          # auto, columns or shared
n_features: 100
n_distortions: 4
