# Any table, specified by dataset.path=FILE or dataset._target_=CLASS, and named after it.
name: ${stem:${dataset.path},${dataset._target_}}
