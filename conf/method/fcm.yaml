name: fcm
_target_: swarmfit.tasks.clustering.FuzzyTask
ignores: [pso, clustering.plain,
  adam, model, loss, class_weight, split, squash, log_target, baselines, compile, metrics, estimator]
paper:
  clustering: {init: random, m: 1.7, tol: 1.0e-18, max_iter: 1000}
presets:
  - ${oc.select:method.${protocol.name},null}
