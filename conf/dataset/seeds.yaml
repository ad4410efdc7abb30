name: seeds
built_in: true
pso:
  paper: {inertia: [0.7, 0.9], cognitive: 0.9, social: 0.1}  # Pickens (2021), Table 1
  default: {}  # Tuned parameters go here.
