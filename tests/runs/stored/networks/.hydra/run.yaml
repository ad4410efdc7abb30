format: 1
config:
  trials: 2
  seed: 0
  scale: standard
  squash: 3
  task: auto
  dataset:
    name: iris
    built_in: true
    path: null
    test_path: null
    target: -1
    drop: []
    keep: []
    categorical: []
    match_case: false
    header: null
    skip: null
    delimiter: null
    decimal: null
    dates: null
    sheet: null
  split:
    test: 0.3
    stratify: true
    shared: false
    validation: 0
  model:
    _target_: swarmfit.models.FeedForward
    hidden:
    - 3
    activation: relu
  loss: auto
  class_weight: null
  pso:
    inertia: 0.7
    schedule: random
    cognitive: 0.5
    social: 4.0
    topology: elite
    clamp:
    - 0.002
    - 0.06
    boundary: clip
    memory: true
    iterations: 150
    particles: 6
    start: fan_in
    penalty: 0.5
    warm_up: 0
    batch_size: null
    bounds: null
    patience: null
  adam: {}
  clusters: null
  clustering:
    max_clusters: 32
  trainer:
    accelerator: auto
    devices: 1
    num_nodes: 1
  compile: false
  report: false
  checkpoint_seconds: 30
  resume: null
  method:
    name: fnn_pso
    _target_: swarmfit.tasks.swarm.SwarmTask
  protocol:
    name: default
overrides:
- trials=2
- pso.particles=6
- pso.iterations=150
- model.hidden=[3]
- report=false
digest: 62517a576951ed461adde514147fda79
