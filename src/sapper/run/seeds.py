"""Randomness that depends on the seed and the sample alone, and leaves the caller's untouched."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4])


def generator(*keys: int | str) -> torch.Generator:
    """On the CPU, so that every device sees the same draws."""
    return torch.Generator().manual_seed(derive_seed(*keys))


@contextmanager
def seeded_globals(*keys: int | str) -> Iterator[None]:
    """Seed the global generators, which users' models may draw from, and put them back after."""
    seed = derive_seed(*keys)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
