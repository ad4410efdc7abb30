trials: 2
seed: 0
scale: robust
squash: 3
log_target: auto
task: auto
dataset:
  name: iris
  built_in: true
  path: null
  test_path: null
  target: auto
  drop: []
  keep: []
  categorical: []
  match_case: false
  header: null
  skip: null
  delimiter: null
  quote: null
  decimal: null
  dates: null
  sheet: null
split:
  test: 0.3
  stratify: true
  shared: false
  seed: null
  validation: 0
  folds: null
  group: auto
  time: auto
model:
  _target_: swarmfit.models.FeedForward
  hidden:
  - 5
  activation: relu
loss: auto
class_weight: null
baselines: true
pso:
  inertia: 0.6
  schedule: random
  cognitive: 0.0
  social: 5.0
  topology: elite
  clamp:
  - 0.002
  - 0.078
  boundary: clip
  memory: false
  iterations: 200
  rule: elite
  particles: 8
  start: fan_in
  penalty: auto
  decision: cheapest
  warm_up: 0
  batch_size: null
  bounds: null
  patience: null
adam: {}
clusters: null
clustering:
  metric: euclidean
  max_clusters: 32
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
compile: false
report: false
checkpoint_seconds: 30
resume: null
trust_code: false
method:
  name: fnn_pso
  _target_: swarmfit.tasks.swarm.SwarmTask
  ignores:
  - adam
  - clusters
  - clustering
protocol:
  name: default
