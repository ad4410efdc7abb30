name: gradient_boosting
_target_: swarmfit.tasks.estimator.GradientBoostingTask
ignores: [estimator._target_, pso, adam, model, compile, clusters, clustering]
