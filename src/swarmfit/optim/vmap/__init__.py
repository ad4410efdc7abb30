"""Tracing a closure once, and evaluating the trace for all particles with `torch.vmap`."""
