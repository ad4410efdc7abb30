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
  - 20
  activation: relu
loss: auto
class_weight: null
baselines: true
pso: {}
adam: {}
clusters: 3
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
  name: pso_kmeans
  _target_: swarmfit.tasks.clustering.SwarmStartTask
  ignores:
  - clustering.m
  - adam
  - model
  - loss
  - class_weight
  - split
  - squash
  - log_target
  - baselines
  - compile
protocol:
  name: default
