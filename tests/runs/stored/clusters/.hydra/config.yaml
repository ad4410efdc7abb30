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
  - 20
  activation: relu
loss: auto
class_weight: null
pso: {}
adam: {}
clusters: 3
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
  name: fcm
  _target_: swarmfit.tasks.clustering.FuzzyTask
protocol:
  name: default
