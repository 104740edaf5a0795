# The fixed structure of experiment=optimizer_study.
n_components: 3
covariance: diagonal
n_restarts: 1
check_every: 10
