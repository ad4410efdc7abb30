# @package _global_
# Searches Adam's parameters with the budget and split of tune=pso, for a fair comparison.
defaults:
  - override /method: fnn_adam
  - override /hydra/sweeper: optuna

split:
  validation: 0.25
report: false
baselines: false

hydra:
  sweeper:
    direction: minimize
    n_trials: 40
    n_jobs: 2
    sampler:
      seed: 0
    params:
      adam.learning_rate: tag(log, interval(0.002, 0.2))
      adam.penalty: tag(log, interval(0.01, 20))
