# @package _global_
# Searches the network's PSO parameters. The test rows are held out first, and never evaluated.
defaults:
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
      pso.topology: choice(elite, global, von_neumann)
      pso.inertia: interval(0.3, 0.9)
      pso.cognitive: interval(0, 2)
      pso.social: interval(1, 6)
      pso.penalty: tag(log, interval(0.01, 20))
