"""Random generators derived from a seed, a purpose and indices, independent of earlier draws.

A trial therefore gets the same numbers for any trial count, block size, device or process count.
A resumed run needs no generator state, and no global state is modified.
"""

from zlib import crc32

import numpy as np


def create_generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return an independent generator, such as `create_generator(seed, "split", trial)`.

    `purpose` is hashed into the seed, so renaming it changes results.
    """
    spawn_key = (crc32(purpose.encode()), *indices)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


def create_hash_keys(seed: int, purpose: str, trials: range) -> np.ndarray:
    """Return each trial's int32 key and salt for `formulas.hash_counter`, (trials, 2)."""
    generator = create_generator(seed, purpose)
    generator.bit_generator.advance(trials.start)  # type: ignore[attr-defined]
    return generator.bit_generator.random_raw(len(trials)).view(np.int32).reshape(-1, 2)
