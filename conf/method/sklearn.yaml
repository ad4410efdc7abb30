# Any scikit-learn classifier or regressor, specified by estimator._target_=CLASS.
name: sklearn
_target_: swarmfit.tasks.estimator.EstimatorTask
ignores: [pso, adam, model, compile, clusters, clustering]
