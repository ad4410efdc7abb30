name: breast_cancer
built_in: true
pso:
  paper: {inertia: 0.9, cognitive: 0.4, social: 0.1}  # Pickens (2021), Table 1
  default: {}  # Tuned parameters go here.
