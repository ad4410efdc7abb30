# @package _global_
# The papers' settings. Method-specific settings are under `paper` in each method's file.
protocol:
  name: paper
trials: 50
scale: none
squash: null
log_target: false
baselines: false
split:
  stratify: ${oc.select:dataset.split.stratify,false}
  group: ${oc.select:dataset.split.group,null}
  time: ${oc.select:dataset.split.time,null}
model:
  activation: tanh
