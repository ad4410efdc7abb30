name: random_forest
_target_: swarmfit.tasks.estimator.RandomForestTask
ignores: [estimator._target_, pso, adam, model, compile, clusters, clustering]
