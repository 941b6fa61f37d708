"""Objects that no backend owns, read on the host through an array protocol."""

from __future__ import annotations

import array
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import _dlpack, _meaning
from .._core._dtypes import NDArray
from .._core._errors import UnsupportedArrayError, unholdable
from .._core._hooks import FastRead, checked
from .._core._protocol import foreign_kind, refusal
from .._core._sparse import sparse_refusal
from .._core._text import type_name
from .._core._view import reraise
from ._sparse import matrix_backend

_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array_struct__", "__array__")
HAS_NULLS = "has nulls, which a dense array cannot mark"
NULLS_REMEDY = "Fill them (fill_null, fillna), or drop the rows that have them"


@functools.lru_cache(maxsize=1024)
def type_has_protocol(kind: type) -> bool:
    found = any(hasattr(kind, name) for name in _PROTOCOLS) or issubclass(kind, memoryview | array.array)
    return found and not issubclass(kind, type | str | bytes)


def has_protocol(x: object) -> bool:
    """Asked of the type where possible, because a protocol property may do real work."""
    if type_has_protocol(type(x)):  # type: ignore[arg-type]
        return True
    own = getattr(x, "__dict__", None)
    return bool(own) and not isinstance(x, type | str | bytes) and any(name in own for name in _PROTOCOLS)  # type: ignore[operator]


def name_of(x: object) -> str:
    package = type(x).__module__.partition(".")[0]
    return "python" if package == "builtins" else package


def packages_of(kind: type) -> set[str]:
    """With those of its bases, so that a subclass is checked as its library's own type is."""
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def fast_reader(x: object) -> Callable[[Any], FastRead | None]:
    if "dask" in packages_of(type(x)) and hasattr(type(x), "chunks") and hasattr(type(x), "compute"):
        return _read_lazy
    if type(x) in (memoryview, array.array, bytes, bytearray):
        return checked(_read_buffer, (), "writable", memoryview)
    try:
        memoryview(x)  # type: ignore[arg-type]
    except Exception as error:
        if "bytes-like" in str(error):  # the type has no buffer at all, and asking each instance is slow
            return functools.partial(read, False)
    return functools.partial(read, True)


def _read_lazy(x: Any) -> FastRead:
    """Its `__array__` drops a mask, and asking twice would compute twice."""
    try:
        return read_method(lambda: np.asanyarray(x.compute()), asks_once=True, spelling="x.compute()")
    except Exception as error:
        reraise(x, error)


def _read_buffer(x: Any) -> FastRead:
    try:
        return FastRead("writable", memoryview(x))
    except Exception as error:
        reraise(x, error)


def read(may_be_buffer: bool, x: Any) -> FastRead | None:
    """None if `x` is on a device."""
    # The protocols of these two kinds succeed, and silently give something else.
    if hasattr(x, "nnz") and (hasattr(x, "toarray") or hasattr(x, "todense")):
        what = f"the sparse {type_name(x)}"
        raise sparse_refusal(what) if matrix_backend(type(x)) else foreign_kind(what, "Call x.todense() first")
    try:
        if hasattr(x, "null_count") and has_protocol(x) and _count_nulls(x):
            raise UnsupportedArrayError(f"cannot convert this {type_name(x)}: it {HAS_NULLS}. {NULLS_REMEDY}.")
        failure = None
        if hasattr(x, "__dlpack__"):
            try:
                return _read_dlpack(x)
            except Exception as error:  # a dtype that DLPack lacks, say, which the next protocol reads
                failure = error
        elif hasattr(x, "__cuda_array_interface__"):
            return None
        return _read_as_numpy(x, may_be_buffer, failure)
    except Exception as error:
        reraise(x, error)


def _count_nulls(x: Any) -> int:
    count = x.null_count
    return count() if callable(count) else count


def _read_dlpack(x: Any) -> FastRead | None:
    if not hasattr(x, "__dlpack_device__"):
        is_on_cuda = hasattr(x, "__cuda_array_interface__")
        return None if is_on_cuda else FastRead("writable", _dlpack.consume(_dlpack.request(x)))
    device = x.__dlpack_device__()[0]
    return FastRead("writable", _dlpack.view_of(x)) if device in _dlpack.HOST_TYPES else None


def _read_as_numpy(x: Any, may_be_buffer: bool, failure: Exception | None) -> FastRead:
    interface = getattr(x, "__array_interface__", None)
    if interface is not None:
        if interface.get("mask") is not None and not np.all(interface["mask"]):  # here True marks what is valid
            raise refusal(f"the masked {type_name(x)}", "Fill it first")
        # PIL hands over a new bytes object each time.
        access = "built" if isinstance(interface.get("data"), bytes) else "writable"
        return FastRead(access, np.asarray(_Interface(interface, x)))
    if may_be_buffer:
        try:
            buffer = memoryview(x)
        except (TypeError, BufferError, ValueError):
            pass
        else:
            return FastRead("writable", np.asarray(buffer))
    if hasattr(x, "__array_struct__"):
        return read_method(functools.partial(np.asanyarray, x))
    if hasattr(x, "__array__"):
        return read_method(x.__array__)
    raise failure or unholdable(
        UnsupportedArrayError(
            f"cannot convert a {type_name(x)}: it is not an array. Pass an array, an object with an array or "
            "buffer protocol, a number or a nested list; for a container of arrays, use convert_tree."
        )
    )


class _Interface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner
        if interface.get("data") is None:
            self.__array_interface__ = {**interface, "data": memoryview(owner)}  # type: ignore[arg-type]


def read_method(
    method: Callable[[], Any],
    keeps_no_copies: bool = False,
    asks_once: bool = False,
    spelling: str = "np.asanyarray(x)",
) -> FastRead:
    """Whether the method copies is found from who else holds its result, or by asking twice: many cannot say."""
    first, references, owner_references = _call_and_count(method)
    if type(first) is not np.ndarray:
        if not isinstance(first, np.ndarray):
            raise ValueError("its __array__ method does not give an array")
        if problem := _meaning.mask_error(first, spelling):
            raise problem
        first = np.asarray(first)
    if owner_references is not None:
        if references <= _LONE and owner_references <= _LONE_OWNER:
            return FastRead("built", first)
        if keeps_no_copies:
            return FastRead("writable", first)
    if asks_once:
        return FastRead("writable", first)
    second = method()
    is_lent = second is first or not first.size or np.may_share_memory(first, second)
    return FastRead("writable" if is_lent else "built", first)


def _call_and_count(method: Callable[[], Any]) -> tuple[NDArray, int, Any]:
    """The result, the references to it, and those to the array that owns its memory; None if no array does."""
    result = method()
    owner = getattr(result, "base", None)
    if owner is None:
        return result, sys.getrefcount(result), 0
    owns = type(owner) is np.ndarray and owner.base is None
    return result, sys.getrefcount(result), sys.getrefcount(owner) if owns else None


_LONE, _LONE_OWNER = _call_and_count(lambda: np.empty(1)[:])[1:]
