"""Derives every random stream from the run's seed and a few counters, so none has to be saved."""

import contextlib
import enum
import random
from collections.abc import Iterator

import numpy as np


class Purpose(enum.IntEnum):
    """What a stream is for. The values are part of what makes a run repeatable."""

    INITIAL_STATE = 1
    UPDATE = 2
    BATCH = 3
    TRAINING_EPISODE = 4
    EVALUATION_EPISODE = 5
    RANDOM_ACTION = 6
    DATASET = 7
    REPORT = 8
    TASKS = 9
    CONTEXT = 10
    RECORDING = 11
    CHOSEN = 12


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    """A NumPy generator for one use."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counters)))


def derive(seed: int, purpose: Purpose, *counters: int) -> int:
    """A seed for one use. It has 31 bits, which every simulator accepts."""
    return int(generator(seed, purpose, *counters).integers(2**31))


@contextlib.contextmanager
def global_generators_preserved() -> Iterator[None]:
    """Restores Python's and NumPy's global generators, which a training environment may use."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
