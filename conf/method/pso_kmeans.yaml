name: pso_kmeans
_target_: swarmfit.tasks.clustering.SwarmStartTask
ignores: [clustering.m,
  adam, model, loss, class_weight, split, squash, log_target, baselines, compile, metrics, estimator]
accepts:  # Any other pso key is an error.
  pso: [particles, iterations, inertia, schedule, cognitive, social, topology, clamp, memory]
paper:
  clustering: {plain: true, tol: 0}
presets:
  - ${oc.select:method.${protocol.name},null}
