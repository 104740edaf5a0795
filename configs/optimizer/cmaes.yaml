# null takes the value that suits the model; a run's config.yaml shows it.
name: cmaes
sigma: null
population: null
covariance: null       # full, diagonal or auto
constants: null        # current or paper
decompose_every: null
tol: null
