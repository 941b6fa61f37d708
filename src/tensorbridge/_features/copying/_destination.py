"""An array that is about to be written, or the part of it that an index picks."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..._core import _copy, _dtypes, _layout, _meaning
from ..._core._dtypes import NDArray
from ..._core._errors import GradientError, InvalidArgumentError, UnsupportedArrayError
from ..._core._protocol import ArrayInfo
from ..._core._text import type_name
from ..._core._view import View
from ..._distributed import sharding_of
from ..._runtime import _executor
from ..._runtime._cache import Request, request_at
from ..._sources import is_array, open_view, reader_of
from ..._sources._wrappers import framework_array

_NO_BYTES = np.dtype([])  # indexing an array of these gives a shape, and costs no memory
_MEMORY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__buffer__")
_BUFFERS = ("memoryview", "array")
_REFUSALS = {
    "readonly": "it is read-only. Write into a copy, from convert(x, ..., copy=True)",
    "immutable": "it can never change. Make a new array with convert_tree(source, destination), and use that instead",
    "autograd": "autograd may need its values. Write into a detached array",
}


def parse_index(index: Any, sync: str | None) -> Any:
    """`index` as integers, slices and an ellipsis; or as a NumPy array of positions on the first axis."""
    if isinstance(index, list | range) or (is_array(index) and len(index.shape)):
        rows = _read_index(index, sync)
        if rows.ndim == 1 and (rows.dtype.kind in "iu" or not rows.size):
            return rows.astype(np.int64) if rows.dtype != np.uint64 else np.minimum(rows, 2**62).astype(np.int64)
    else:
        parts = () if index is None else index if isinstance(index, tuple) else (index,)
        try:
            return tuple([_parse_part(each, sync) for each in parts])
        except TypeError:
            pass
    raise InvalidArgumentError(
        f"index={index!r} is not supported. Pass an integer, a slice, a tuple of those, or a row of integers."
    )


def _read_index(x: Any, sync: str | None) -> NDArray:
    if _meaning.mask_error(x):
        raise InvalidArgumentError("the index has masked entries. Leave them out, and their part of the source too.")
    return np.asarray(_executor.convert(x, request_at("numpy", {"sync": sync, "copy": True})))


def _parse_part(x: Any, sync: str | None) -> Any:
    if type(x) is slice:
        return slice(*[None if each is None else _position(each, sync) for each in (x.start, x.stop, x.step)])
    return x if x is ... else _position(x, sync)


def _within(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The same index with no bound beyond its axis. NumPy allows any, and a framework may overflow."""
    parts = list(index)
    skipped = index.index(...) if ... in index else len(index)
    for n, part in enumerate(index):
        if type(part) is slice:
            length = shape[n if n < skipped else n - len(index)]
            start, stop, step = part.indices(length)
            parts[n] = slice(start, stop, min(step, length or 1))
    return tuple(parts)


def _position(x: Any, sync: str | None) -> int:
    x = _read_index(x, sync) if is_array(x) else x
    if isinstance(x, bool) or np.ndim(x) > 0:
        raise TypeError
    return operator.index(x)


def _open(x: Any) -> View:
    """A View of `x`, if a write to that is sure to reach `x` and is allowed."""
    has_memory = any(hasattr(x, name) for name in _MEMORY_PROTOCOLS) or type(x).__name__ in _BUFFERS
    view = open_view(x) if reader_of(x).owned or has_memory else None
    if view is None or view.info.fresh:
        problem = "it has no memory of its own that we can write to. Use its library's assignment"
    elif sharding_of(x) is not None and view.backend.capabilities().access != "immutable":
        problem = 'it spans processes. Write this process\'s part into to_torch(x, part="local"), which shares'
    elif view.info.refusal is not None or view.state.loss:
        problem = "it is not a plain dense array. Write into its values, or use its library's assignment"
    elif view.info.access == "autograd" and view.backend._tape_hooks().is_differentiated(view.array):
        raise GradientError(
            f"cannot write into this {type_name(x)}: it needs a gradient. Write where none is recorded, as under "
            "torch.no_grad()."
        )
    elif view.info.access != "autograd" and not view.backend._storage_hooks().is_assignable(
        view.array, view.info.access
    ):
        problem = _REFUSALS[view.info.access]
    elif view.info.strides and _layout.may_overlap_itself(view.info.shape, view.info.strides, view.info.dtype.itemsize):
        problem = "its elements overlap, as a broadcast array's do. Write into a contiguous copy"
    else:
        return view
    raise UnsupportedArrayError(f"cannot write into this {type_name(x)}: {problem}.")


class Destination:
    """Making one checks that it can be written.

    Attributes:
        memory: The whole array as NumPy sees it, if the host can write it now. Otherwise its framework has to.
    """

    def __init__(self, x: Any, index: Any) -> None:
        self._view = view = _open(framework_array(x))
        self._index, info = index, view.info
        self.dtype = _dtypes.plain(info.dtype)
        try:
            self.shape = np.empty(info.shape, _NO_BYTES)[self._as_view_index()].shape
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the index does not suit the shape {info.shape} ({error}). Pass one that does."
            ) from None
        is_direct = (
            view.state.is_at_hand and info.access in ("writable", "autograd") and not (info.obstacle or info.traced)
        )
        self.memory = view.values() if is_direct else None
        if not is_direct and isinstance(index, tuple):
            if any(type(each) is slice and (each.step or 1) < 0 for each in index):
                raise InvalidArgumentError(
                    f"{view.backend.name} cannot write in reverse here. Reverse the source instead."
                )
            self._index = _within(index, info.shape)

    def _as_view_index(self) -> Any:
        """With an ellipsis, NumPy gives a view even of one element."""
        index = self._index
        return (*index, ...) if isinstance(index, tuple) and ... not in index else index

    def region(self) -> ArrayInfo:
        """Memory that includes all that will be written."""
        if self.memory is None or not isinstance(self._index, tuple):
            return self._view.info
        return ArrayInfo.of_view(self._view.info.backend, self.memory[self._as_view_index()])

    def request(self, **options: Any) -> Request:
        """For an array that its framework can assign from."""
        backend, device = self._view.backend, self._view.info.device
        return request_at((backend, backend.device_of(self._view.array) or device), {"writable": False, **options})

    def stage_index(self, sync: str | None) -> None:
        """Give a row of positions to the framework, which may mean an upload."""
        if self.memory is None and isinstance(self._index, np.ndarray):
            rows = self._index % (self._view.info.shape[0] or 1)
            self._index = _executor.convert(rows, self.request(sync=sync, donate=True))

    def write(self, values: Any) -> None:
        """`values` is a NumPy array if there is `memory`, and otherwise what `request` gave."""
        view, storage = self._view, self._view.backend._storage_hooks()
        if 0 in self.shape:
            return
        if self.memory is None:
            if isinstance(self._index, tuple) and not self._index:
                view.backend.assign(view.array, values)
            else:
                storage.assign_at(view.array, self._index, values)
            return
        if isinstance(self._index, tuple):
            _copy.copy_into(self.memory[self._as_view_index()], values)
        else:
            _scatter(self.memory, self._index, values)
        storage.note_written(view.array)


def _scatter(memory: NDArray, rows: NDArray, values: NDArray) -> None:
    """NumPy's assignment casts as it goes, but lacks some casts, and copies the bytes of a boolean as they are."""
    if _dtypes.name_of(values.dtype) in _dtypes.STANDARD and values.dtype.kind in "iuf" and memory.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            memory[rows] = values
    else:
        cast = np.empty(values.shape, memory.dtype)
        _copy.copy_into(cast, values)
        memory[rows] = cast
