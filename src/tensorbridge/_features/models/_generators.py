"""Reading and writing the state of a random generator that a module keeps."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np
import torch

from ...backends._torch import _tensors

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with _tensors.outside_transforms():
            return _tensors.to_view(generator.get_state()).tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False))


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        with _tensors.outside_transforms():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(pickle.loads(state))
