"""Reading a sample from a .npy file."""

from __future__ import annotations

import tokenize

import numpy as np

from .._core import _dtypes, _memory
from .._core._dtypes import NDArray
from .._core._errors import InvalidArgumentError
from .._core._stored import PathLike
from .._core._text import printable
from ._environment import check_fits

_REMEDY = "Save one array of numbers with np.save(path, x), or pass the sample to bench.run in Python."


def _unreadable(path: PathLike, why: str, remedy: str = _REMEDY) -> InvalidArgumentError:
    return InvalidArgumentError(printable(f"cannot read the sample {path}: {why}. {remedy}"))


def load(path: PathLike) -> NDArray:
    """The file's array, in the file's order of axes and bytes."""
    try:
        # Mapping never unpickles, and checks the header against the file's length before anything is allocated.
        stored = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise _unreadable(path, str(error.strerror or error), "Give the path of a .npy file.") from None
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise _unreadable(path, f"it is not a whole .npy file of numbers ({str(error)[:100]})") from None
    if _dtypes.name_of(stored.dtype) not in _dtypes.NUMERIC:
        raise _unreadable(path, f"its dtype is {stored.dtype}, not a number's")
    check_fits(stored.nbytes)
    # Aligned, since where NumPy happens to put an array decides whether JAX can share it, and differs between runs.
    axes = range(stored.ndim)
    array = _memory.allocate(stored.shape, stored.dtype, axes[::-1] if np.isfortran(stored) else axes)
    array[...] = stored
    return array
