"""evosax's evolution strategies on a 784-64-10 network, for the benchmark of large networks."""

from itertools import product
from time import process_time

import jax
import numpy as np
import optax
from evosax.algorithms import PGPE, SNES, Open_ES
from jax import numpy as jnp

POPULATION_SIZE, BATCH_SIZE, ITERATIONS_PER_CALL = 64, 128, 10
SETTINGS = {  # The learning rates and standard deviations to try.
    Open_ES: [*product((0.003, 0.01), (0.02, 0.06))],
    PGPE: [*product((0.003, 0.01), (0.02, 0.06))],
    SNES: [*product((1, 3), (0.02, 0.06))],
}


def run_strategy(strategy_class, learning_rate, deviation, activation, rows, test_rows, seconds):
    """Return the accuracy on `test_rows` after `seconds` of CPU time, without compilation."""
    x, y = (jnp.asarray(tensor.numpy()) for tensor in rows)
    random = np.random.default_rng(0)
    shapes = [((784, 64), 784), ((64,), 784), ((64, 10), 64), ((10,), 64)]
    weights = [jnp.float32(random.uniform(-1, 1, shape) / fan_in**0.5) for shape, fan_in in shapes]

    def compute_outputs(weights, x):
        hidden = x @ weights[0] + weights[1]
        hidden = jax.nn.relu(hidden) if activation == "relu" else jnp.sign(hidden)
        return hidden @ weights[2] + weights[3]

    def compute_loss(weights, x, y):
        outputs = compute_outputs(weights, x)
        return optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()

    optimizer = (optax.sgd if strategy_class is SNES else optax.adam)(learning_rate)
    if strategy_class is Open_ES:
        schedule = optax.constant_schedule(deviation)
        strategy = Open_ES(POPULATION_SIZE, weights, optimizer=optimizer, std_schedule=schedule)
        settings = strategy.default_params
    else:
        strategy = strategy_class(POPULATION_SIZE, weights, optimizer=optimizer)
        settings = strategy.default_params.replace(std_init=deviation)

    def run_iteration(state, key):
        batch_key, ask_key, tell_key = jax.random.split(key, 3)
        indices = jax.random.randint(batch_key, (BATCH_SIZE,), 0, len(x))
        population, state = strategy.ask(ask_key, state, settings)
        losses = jax.vmap(compute_loss, (0, None, None))(population, x[indices], y[indices])
        return strategy.tell(tell_key, population, losses, state, settings)[0], None

    def run_iterations(state, key):
        return jax.lax.scan(run_iteration, state, jax.random.split(key, ITERATIONS_PER_CALL))[0]

    state, key = strategy.init(jax.random.key(0), weights, settings), jax.random.key(1)
    compiled, start = jax.jit(run_iterations).lower(state, key).compile(), process_time()
    while process_time() - start < seconds:
        key, iteration_key = jax.random.split(key)
        state = jax.block_until_ready(compiled(state, iteration_key))
    outputs = compute_outputs(strategy.get_mean(state), test_rows[0].numpy())
    return float(np.mean(np.asarray(outputs).argmax(1) == test_rows[1].numpy()))
