name: mammographic_mass
built_in: true
pso:
  paper: {inertia: [0.6, 0.9], cognitive: 0.1, social: 0.9}  # Pickens (2021), Table 1
  default: {}  # Tuned parameters go here.
