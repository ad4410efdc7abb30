name: fnn_pso
_target_: swarmfit.tasks.swarm.SwarmTask
ignores: [estimator, adam, clusters, clustering]
paper:
  pso:
    {particles: 100, iterations: 1000, start: unit, clamp: null, penalty: 0, batch_size: null,
     decision: likeliest}
presets:
  - ${oc.select:method.${protocol.name},null}
  - pso: ${oc.select:dataset.pso.${protocol.name},null}
