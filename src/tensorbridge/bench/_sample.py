"""The user's own input: what it is made of, and what tells it from another."""

from __future__ import annotations

import hashlib
import math
import os
import sys
from typing import Any, NamedTuple

import numpy as np

from .._core import _dtypes
from .._core._errors import BridgeError, InvalidArgumentError, UnsupportedArrayError
from .._core._text import type_name
from .._features._describe import Description, describe
from .._features._fetch import wait
from .._features.trees._tree import FlatTree
from .._runtime._api import explain
from .._sources import is_array
from ..backends import _registry
from . import _inputs, _pickling
from ._records import Case


class Sample(NamedTuple):
    """A sample, packed for the benchmark's process."""

    pickled: bytes
    is_tree: bool
    paths: tuple[str, ...]
    source: str  # its frameworks, as in "numpy+torch"
    device: str
    dtypes: tuple[str, ...]
    shape: str  # empty for a tree
    elements: int
    nbytes: int
    form: str  # everything about it that makes one job differ from another

    def case(self, source: str, target: str, device: str, x64: bool) -> Case:
        """The sample's case for one pair. Its fingerprint counts JAX's narrowing, which makes another job of it."""
        narrows = not x64 and "jax" in (source, target) and any(name in _dtypes.NARROWER for name in self.dtypes)
        fingerprint = hashlib.sha256(ascii((self.form, narrows)).encode()).hexdigest()[:8]
        return Case(source, target, self.nbytes, "+".join(self.dtypes), "sample", device, self.shape, fingerprint)


def jax_has_x64() -> bool:
    """Whether JAX has 64-bit types in this program, or would have once imported."""
    if "jax" in sys.modules:
        return bool(sys.modules["jax"].config.jax_enable_x64)
    return os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "y", "yes", "t", "true", "on")


def device_name(description: Description) -> str:
    device = description.device or "cpu"
    return "cpu" if device.startswith("cpu") else device


def _refusal(leaf: Any, **options: Any) -> BridgeError | None:
    try:
        explain(leaf, "numpy", **options)
    except BridgeError as error:
        return error
    return None


def _describe(leaf: Any, path: str) -> Description:
    """Describe one array of the sample. Results are checked in NumPy, so it must be able to go there."""
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise UnsupportedArrayError(f"cannot benchmark sample{path}, which has masked values. Pass x.filled(value).")
    error = _refusal(leaf)
    if error is None:
        return describe(leaf)
    if _refusal(leaf, sparse=False) is None:
        raise UnsupportedArrayError(
            f"cannot benchmark sample{path}, which is sparse. Leave it out, or measure the input 'sparse' instead."
        )
    hint = "" if is_array(leaf) else " For a loader, pass one batch: next(iter(loader))."
    raise type(error)(f"cannot benchmark sample{path}, since no result could be checked: {error}{hint}")


def _form(leaf: Any, description: Description | None) -> tuple[Any, ...]:
    """What about a leaf decides the work of converting it, and is the same in every batch of one job."""
    if description is None:
        return (type(leaf).__name__,)
    assert description.dtype is not None
    form = (description.backend, description.shape, _dtypes.name_of(description.dtype), description.dtype.isnative)
    owner = _registry.find(leaf)
    if owner is None or form[2] == _dtypes.STRING:  # the longest text in a batch decides its strides
        return form
    info = owner.describe(leaf)
    return (*form, device_name(description), info.access, None if info.is_dense("C") else info.strides)


def take(x: Any) -> Sample:
    """Describe and pack `x`. A container is a tree, unless it is a list with no array in it."""
    flat = FlatTree(wait(x))
    is_container = not is_array(x) and not (len(flat.leaves) == 1 and flat.leaves[0] is x)
    is_tree = is_container and (bool(flat.array_positions()) or not isinstance(x, list | tuple))
    leaves = flat.leaves_by_path() if is_tree else {"": x}
    arrays = {path: _describe(leaf, path) for path, leaf in leaves.items() if not is_tree or is_array(leaf)}
    counts = [(math.prod(each.shape), each.dtype) for each in arrays.values() if each.dtype is not None]
    nbytes = sum(count * dtype.itemsize for count, dtype in counts if _dtypes.name_of(dtype) != _dtypes.STRING)
    if not nbytes:
        raise InvalidArgumentError(
            f"the sample, a {type_name(x)}, holds no array with numbers in it. Pass an array or one batch of them; "
            "for a loader, that is next(iter(loader))."
        )
    try:
        pickled = _pickling.dumps(x)
    except BridgeError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"the sample cannot be sent to the benchmark's process ({error}). Take out what cannot be pickled."
        ) from error
    return Sample(
        pickled=pickled,
        is_tree=is_tree,
        paths=tuple(leaves),
        source="+".join(sorted({each.backend for each in arrays.values()})),
        device=max(map(device_name, arrays.values()), key=lambda device: device != "cpu"),
        dtypes=tuple(sorted({_dtypes.name_of(dtype) for _, dtype in counts})),
        shape="" if is_tree else _inputs.spell_shape(arrays[""].shape),
        elements=sum(count for count, _ in counts),
        nbytes=nbytes,
        form=ascii([(path, _form(leaves[path], arrays.get(path))) for path in sorted(leaves)]),
    )
