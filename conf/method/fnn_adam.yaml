name: fnn_adam
_target_: swarmfit.tasks.adam.AdamTask
ignores: [estimator, pso, compile, clusters, clustering]
paper:  # Neither paper uses Adam. This is the thesis' loss and number of iterations.
  adam: {iterations: 1000, penalty: 0, batch_size: null}
presets:
  - ${oc.select:method.${protocol.name},null}
  - adam: ${oc.select:dataset.adam.${protocol.name},null}
