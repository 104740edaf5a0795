# null takes the value that suits the model; a run's config.yaml shows it.
name: cmaes_reference
sigma: null
population: null
tol: null
