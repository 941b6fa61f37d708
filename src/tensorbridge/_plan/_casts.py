"""Which dtype arrives, and what to say when that costs something."""

from __future__ import annotations

from .._core import _dtypes
from .._core._devices import Device
from .._core._dtypes import DType
from .._core._errors import UnsupportedDtypeError, unholdable
from .._core._facts import Facts
from .._core._options import Options
from .._core._protocol import Capabilities


def result_dtype(facts: Facts, target: Capabilities, device: Device, options: Options) -> tuple[DType, bool]:
    """The dtype that arrives, and whether the target forced it to be narrower."""
    dtype = facts.dtype if options.dtype is None else options.dtype
    if target.dtypes is None:
        return dtype, False
    name = _dtypes.name_of(dtype)
    cannot_follow = name in target.narrowing and not device.is_host and device.kind != facts.state.device.kind
    if facts.state.name == target.name and dtype == facts.dtype and not cannot_follow:
        return facts.dtype, False
    if options.dtype is None and name in target.narrowing:
        return _dtypes.resolve(target.narrowing[name]), True
    if name in target.dtypes and (dtype.isnative or options.dtype is None):
        return _dtypes.plain(_dtypes.native(dtype)), False
    raise cannot_hold(facts.dtype, target, options)


def cannot_hold(source: DType, target: Capabilities, options: Options) -> UnsupportedDtypeError:
    dtype = source if options.dtype is None else options.dtype
    name = _dtypes.name_of(dtype)
    what = f"strings or objects (dtype {dtype})" if name == _dtypes.STRING else f"dtype {dtype}"
    remedy = _remedy(source, target, options)
    if name in target.narrowing:
        remedy = f"{target.narrowing_remedy}, or {remedy[0].lower()}{remedy[1:]}"
    error = UnsupportedDtypeError(f"{target.name} cannot hold {what}. {remedy}.")
    return unholdable(error) if options.dtype is None else error


def _remedy(source: DType, target: Capabilities, options: Options) -> str:
    """Advice that changes no value without saying so."""
    # An old ml_dtypes lacks some that the target has.
    held = [name for name in _dtypes.NUMERIC if name in (target.dtypes or ()) and _dtypes.from_name(name) is not None]
    option = spell(source, None, options)
    if options.dtype is not None:
        return f"Pass {option} with one of: {', '.join(held)}"
    if source.kind in "mM":
        start = "(x - x.min())" if source.kind == "M" else "x"
        return f'Make numbers of them first, in a unit of your choice, as in {start} / np.timedelta64(1, "s")'
    if source.kind == "O":
        floats = "float64" if "float64" in held else "float32"
        return f'If they are numbers, such as decimals, pass dtype="{floats}" to round them. If not, encode them first'
    if source.kind in "SUT":
        return "Make numbers of them first: parse them, or encode them as np.unique(x, return_inverse=True) does"
    if source.names:
        return "Convert its fields one at a time"
    if exact := [name for name in held if _dtypes.holds_exactly(_dtypes.resolve(name), source)]:
        return f"Pass {option} with one that holds every value: {', '.join(exact)}"
    return f"No dtype of its holds every value. If yours allow it, pass {option} with one of: {', '.join(held)}"


def spell(source: DType, dtype: DType | None, options: Options) -> str:
    """The option that casts `source`. In a tree, a plain dtype would cast the other leaves as well."""
    kind = _dtypes.kind_of(source)
    if options.in_tree and kind:
        return f'dtype={{"{kind}": ...}}' if dtype is None else f'dtype={{"{kind}": "{dtype}"}}'
    return "dtype=" if dtype is None else f'dtype="{dtype}"'


def _ask_for(wide: DType, narrow: DType, options: Options) -> str:
    if options.of_result:
        return f"cast the result to {narrow} inside the function"
    return f"pass {spell(wide, narrow, options)}"


def overflow_remedy(wide: DType, narrow: DType, target: Capabilities, options: Options) -> str:
    if options.literals and not _dtypes.is_inexact(narrow):  # with that option, a Python integer never wraps
        return str(target.narrowing_remedy)
    outcome = "let it overflow to infinity" if _dtypes.is_inexact(narrow) else "let it wrap around"
    return f"{target.narrowing_remedy}, or {_ask_for(wide, narrow, options)} to {outcome}"


def rounding(wide: DType, narrow: DType, target: Capabilities, options: Options) -> str:
    return (
        f"{target.name} narrows {wide} to {narrow}, which rounds the values. "
        f"{target.narrowing_remedy}, or {_ask_for(wide, narrow, options)} to say that it is meant."
    )


def may_round_integers(source: DType, options: Options) -> bool:
    """Whether a dtype that was probably meant for a tree's floats can change this leaf."""
    dtype = options.dtype
    if not options.in_tree or options.by_kind or dtype is None or source.kind not in "iu":
        return False
    return _dtypes.is_inexact(dtype) and not _dtypes.holds_exactly(dtype, source)


def integers_rounded(source: DType, dtype: DType, is_sure: bool) -> str:
    return (
        f'dtype="{dtype}" {"rounds" if is_sure else "may round"} these {source} values. Pass '
        f'dtype={{"{_dtypes.kind_of(dtype)}": "{dtype}"}} to leave integers as they are, or '
        f'dtype={{"numeric": "{dtype}"}} to say that it is meant.'
    )
