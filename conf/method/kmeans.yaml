name: kmeans
_target_: swarmfit.tasks.clustering.ClusteringTask
ignores: [pso, clustering.m, clustering.plain,
  adam, model, loss, class_weight, split, squash, log_target, baselines, compile, metrics, estimator]
paper:
  clustering: {init: random, tol: 0}
presets:
  - ${oc.select:method.${protocol.name},null}
