"""evosax's PSO on a multilayer perceptron, for the swarm benchmarks."""

from itertools import pairwise

import jax
import numpy as np
from evosax.algorithms import PSO
from jax import numpy as jnp

PARTICLE_COUNT = 100


def compile_evosax(
    trial_count, row_count, widths, activation, iteration_count, trials_by, rows_last, unroll=1
):
    """Return a function that runs `iteration_count` iterations of all trials in one XLA call.

    `trials_by` is `vmap` or `map`, `rows_last` selects the data layout, and `unroll` is the number
    of iterations in one step of the `scan`.
    """
    random = np.random.default_rng(0)
    x = random.normal(size=(trial_count, row_count, widths[0])).astype(np.float32)
    y = np.eye(widths[-1], dtype=np.float32)[random.integers(widths[-1], size=x.shape[:2])]
    x, y = (jnp.asarray(array.mT if rows_last else array) for array in (x, y))
    dim_count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    swarm = PSO(population_size=PARTICLE_COUNT, solution=jnp.zeros(dim_count))
    settings = swarm.default_params

    def compute_loss(weights, units, y):
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            matrix, bias, weights = jnp.split(weights, [inputs * outputs, (inputs + 1) * outputs])
            matrix = matrix.reshape(outputs, inputs)
            units = getattr(jax.nn, activation)(units) if depth else units
            units = matrix @ units + bias[:, None] if rows_last else units @ matrix.T + bias
        return -(jax.nn.log_softmax(units, 0 if rows_last else 1) * y).sum() / row_count

    compute_losses = jax.vmap(compute_loss, (0, None, None))

    def initialize(key):
        position = jax.random.uniform(key, (PARTICLE_COUNT, dim_count))
        return swarm.init(key, position, jnp.full(PARTICLE_COUNT, 1e9), settings)

    def search(key, state, x, y):
        def step(state, key):
            position, state = swarm.ask(key, state, settings)
            state, _ = swarm.tell(key, position, compute_losses(position, x, y), state, settings)
            return state, state.best_fitness

        return jax.lax.scan(step, state, jax.random.split(key, iteration_count), unroll=unroll)[1]

    def search_in_turn(*arguments):
        return jax.lax.map(lambda trial: search(*trial), arguments)

    keys = jax.random.split(jax.random.key(0), trial_count)
    arguments = keys, jax.jit(jax.vmap(initialize))(keys), x, y
    search_all = jax.vmap(search) if trials_by == "vmap" else search_in_turn
    compiled = jax.jit(search_all).lower(*arguments).compile()
    return lambda: compiled(*arguments).block_until_ready()
