"""Elementwise formulas, written once: torch calls them, and numba and Triton compile them.

A formula uses only operators, `operations` and other formulas. Triton requires that each `if` tests
a compile-time constant, and that a branch which returns has an `else`.
"""

from swarmfit.backends.operations import (
    Values,
    absolute,
    clamp,
    exp,
    log,
    maximum,
    minimum,
    power,
    sqrt,
    tanh,
    to_float32,
    to_int64,
    where,
)

# Kernels identify an activation or a loss by its index in these tuples.
ACTIVATION_NAMES = (
    *("identity", "relu", "tanh", "sigmoid", "leaky_relu", "elu"),
    *("selu", "gelu", "silu", "mish", "softplus"),
)
IDENTITY, RELU, TANH, SIGMOID, LEAKY_RELU, ELU, SELU, GELU, SILU, MISH, SOFTPLUS = range(11)
LOSS_NAMES = (
    *("", "squared_error", "absolute_error", "robust_error", "poisson"),
    *("cross_entropy", "class_entropies", "error_rate", "cost", "f1_macro"),
)
NO_LOSS, SQUARED_ERROR, ABSOLUTE_ERROR, ROBUST_ERROR, POISSON = range(5)
CROSS_ENTROPY, CLASS_ENTROPIES, ERROR_RATE, COST, F1_MACRO = range(5, 10)

MAX_COMPRESSED = 12.0  # The supremum of `compress_distance`.
OUTLIER_TARGET = 6.0  # `ROBUST_ERROR` is absolute for scaled targets of a larger magnitude.
MAX_LOG_RATE = 40.0  # `POISSON` continues exp linearly above this, so that it does not overflow.
LOW_WORD_SCALE = 2.0**30  # The low words of up to 2**33 fixed-point values add up without overflow.


def update_velocity(
    x: Values,
    v: Values,
    personal_best: Values,
    attractor: Values,
    r1: Values,
    r2: Values,
    inertia: Values,
    cognitive: Values,
    social: Values,
) -> Values:
    """Return the next velocity (Kennedy and Eberhart, 1995; Shi and Eberhart, 1998)."""
    return inertia * v + cognitive * (r1 * (personal_best - x)) + social * (r2 * (attractor - x))


def apply_bounds(x: Values, v: Values, lower: Values, upper: Values, reflect: Values) -> Values:
    """Return the position and velocity after clipping or reflection at `lower` and `upper`."""
    clipped = clamp(x, lower, upper)
    if reflect:
        return reflect_position(x, lower, upper), where(clipped == x, v, -v)
    return clipped, where(clipped == x, v, 0.0)


def reflect_position(x: Values, lower: Values, upper: Values) -> Values:
    """Mirror `x` at the bound that it crossed, and clip it if it then crosses the other."""
    clipped = clamp(x, lower, upper)
    return clamp(clipped + (clipped - x), lower, upper)


def hash_counter(key: Values, salt: Values, iteration: Values, counter: Values) -> Values:
    """Hash four int32 values to two random integers below 2**24.

    `key` and `salt` identify a stream. `iteration` enters between two rounds, so no iteration
    repeats another's sequence at shifted counters. The two odd multipliers are from Chris Wellons'
    Hash Prospector, and the high bits of a product are the best mixed.
    """
    iteration_hash = mix_bits(mix_bits(mix_bits(salt + iteration)) ^ key)
    first = mix_bits(mix_bits(mix_bits(counter * 0x21F0AAAD + key) ^ iteration_hash))
    return (first >> 8) & 0xFFFFFF, (mix_bits(first ^ salt) >> 8) & 0xFFFFFF


def mix_bits(bits: Values) -> Values:
    """Apply one hash round. The mask removes the sign extension of the arithmetic shift."""
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97


def draw_uniform_pair(key: Values, salt: Values, iteration: Values, counter: Values) -> Values:
    """Return the two results of `hash_counter` as float32 values in [0, 1)."""
    first, second = hash_counter(key, salt, iteration, counter)
    return to_float32(first) * 2.0**-24, to_float32(second) * 2.0**-24


def draw_integer(
    limit: Values, key: Values, salt: Values, iteration: Values, counter: Values
) -> Values:
    """Return a random int64 in `range(limit)`."""
    high, low = hash_counter(key, salt, iteration, counter)
    return (to_int64(high) * 2**24 + low) % limit


def compress_distance(distance: Values) -> Values:
    """Map [0, inf) strictly monotonically to [0, `MAX_COMPRESSED`), with slope 1 at 0."""
    logarithm = log(1 + minimum(distance, 1e300))
    return logarithm * MAX_COMPRESSED / (logarithm + MAX_COMPRESSED)


def scale_features(
    x: Values,
    fill: Values,
    shift: Values,
    gain: Values,
    low: Values,
    high: Values,
    squash: Values,
    compress: Values,
) -> Values:
    """Impute and scale `x`; see `data.preprocess.Preprocessor`.

    A false `compress` ignores `low` and `high`, and `squash=0` disables squashing.
    """
    x = where(x == x, x, fill)
    if compress:
        clipped = clamp(x, low, high)
        excess = compress_distance(absolute(x - clipped) * gain)
        z = (clipped - shift) * gain + where(x < clipped, -excess, excess)
    else:
        z = (x - shift) * gain
    if squash != 0:
        z = clamp(z, -1e18, 1e18)  # The square of z must be finite.
        z = z / sqrt(z * z * (1 / (squash * squash)) + 1)
    return z


def apply_activation(z: Values, activation: Values) -> Values:
    """Apply the activation `ACTIVATION_NAMES[activation]`, with torch's default parameters."""
    if activation == RELU:
        z = maximum(z, 0.0)
    elif activation == TANH:
        z = tanh(z)
    elif activation == SIGMOID:
        z = compute_sigmoid(z)
    elif activation == LEAKY_RELU:
        z = maximum(z, 0.0) + 0.01 * minimum(z, 0.0)
    elif activation == ELU:
        z = compute_elu(z, 1.0)
    elif activation == SELU:
        z = 1.0507009873554805 * compute_elu(z, 1.6732632423543772)
    elif activation == GELU:
        z = z * compute_normal_cdf(z)
    elif activation == SILU:
        z = z * compute_sigmoid(z)
    elif activation == MISH:
        exponential = exp(minimum(z, 20.0))
        numerator = exponential * (exponential + 2)
        z = z * (numerator / (numerator + 2))  # The ratio is tanh(softplus(z)).
    elif activation == SOFTPLUS:
        z = compute_softplus(z)
    return z


def compute_sigmoid(z: Values) -> Values:
    exponential = exp(minimum(z, 20.0))
    return exponential / (exponential + 1)


def compute_softplus(z: Values) -> Values:
    return maximum(z, 0.0) + log(1 + exp(-absolute(z)))


def compute_elu(z: Values, alpha: Values) -> Values:
    return maximum(z, 0.0) + alpha * (exp(minimum(z, 0.0)) - 1)


def compute_normal_cdf(z: Values) -> Values:
    """Evaluate formula 26.2.17 of Abramowitz and Stegun (1964), whose error is below 7.5e-8."""
    t = 1 / (1 + 0.2316419 * absolute(z))
    series = 0.710706871 + t * (-0.726576013 + t * 0.530702714)
    tail = t * (0.127414796 + t * (-0.142248368 + t * series)) * exp(z * z * -0.5)
    return where(z < 0, tail, 1 - tail)


def compute_regression_loss(output: Values, target: Values, loss: Values) -> Values:
    """Return a row's loss, where `loss` is from `SQUARED_ERROR` to `POISSON`."""
    error = output - target
    if loss == SQUARED_ERROR:
        value = error * error * 0.5
    elif loss == ABSOLUTE_ERROR:
        value = absolute(error)
    elif loss == ROBUST_ERROR:
        is_outlier = absolute(output * 0 + target) > OUTLIER_TARGET
        value = where(is_outlier, absolute(error), error * error * 0.5)
    else:
        value = compute_poisson_deviance(output, output * 0 + target)
    return value


def compute_poisson_deviance(log_rate: Values, target: Values) -> Values:
    """Return half the Poisson deviance, which is 0 where `exp(log_rate)` equals `target`."""
    capped = minimum(log_rate, MAX_LOG_RATE)
    rate = exp(capped) * (1 + (log_rate - capped))
    return rate - target + target * (log(maximum(target, 1e-30)) - log_rate)


def compute_cross_entropy(exp_sum: Values, max_logit: Values, target_logit: Values) -> Values:
    """Return a row's cross-entropy, given the sum of `exp(logit - max_logit)` over its classes."""
    return log(exp_sum) + (max_logit - target_logit)


def compute_zero_one_loss(predicted: Values, target: Values) -> Values:
    """Return 1 for a misclassified row, 0 for a correct one, and NaN where `predicted` is NaN."""
    return where(predicted == target, predicted * 0, predicted * 0 + 1)


def compute_unnormalized_membership(square: Values, min_square: Values, m: Values) -> Values:
    """Return a row's fuzzy membership and its m-th power, before normalization (Bezdek, 1981).

    `square` is the squared distance from the centre, and `min_square` that from the nearest
    centre. Only their ratio is raised to a power, so nothing overflows.
    """
    ratio = min_square / square
    membership = power(ratio, 1 / (m - 1))
    return membership, membership * ratio


def split_fixed_point(scaled: Values) -> Values:
    """Return float64 values below 2**62 as a high and a low int64 word.

    Integer addition is associative, so atomic sums of these words are deterministic.
    """
    high = to_int64(scaled)
    return high, to_int64((scaled - high) * LOW_WORD_SCALE)
