"""PSO as a torch optimizer: parameter groups, step size and closure evaluation."""
