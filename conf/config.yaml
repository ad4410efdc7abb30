# `base_config` has every key and its default, from the dataclasses in swarmfit.config.
# `python train.py --cfg job` prints them, and docs/reference.md describes them.
defaults:
  - base_config
  - _self_
  - dataset: iris
  - method: fnn_pso
  - protocol: default
  - tune: null
  - callbacks: null
  - logger: null
  - override hydra/help: swarmfit
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  # A run writes .hydra/ itself, after checking that the directory contains no other run.
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${as_folder:${dataset.name}}_${method.name}
  sweep:
    subdir: ${hydra.job.num}_${as_folder:${dataset.name}}_${method.name}_${protocol.name}
