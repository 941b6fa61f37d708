"""Turning the arguments of `run` into cases, and refusing those that cannot be run."""

from __future__ import annotations

import importlib.util
import itertools
import math
import os
from typing import Any

from .._core import _devices, _dtypes
from .._core._errors import DeviceError, InvalidArgumentError, check_choice
from .._runtime import _targets
from ..backends import _registry
from . import _inputs, _job, _npy, _sample
from ._kinds import INPUTS, Array, kind_of
from ._records import Case
from ._sample import Sample

DEFAULT_SIZES = ("1KiB", "256KiB", "16MiB")
# The arguments that describe generated inputs, with their defaults.
_GENERATED = {
    "inputs": ["array"],
    "sizes": list(DEFAULT_SIZES),
    "dtypes": ["float32"],
    "layouts": ["dense"],
    "shapes": [],
}


def as_list(values: Any) -> list[Any]:
    """Without repeats. A lone name or number is a list of one."""
    return list(dict.fromkeys([values] if isinstance(values, str | int) else values))


def _check_installed(name: str) -> None:
    if not _registry.is_known(name) or not _registry.is_installed(name):
        _registry.get(name)


def choose_pairs(pairs: Any, targets: Any, on_host: bool, sample: Sample | None) -> list[tuple[str, str]]:
    """The sources and targets to run: those named, or else all that are installed."""
    if pairs is not None and targets is not None:
        raise InvalidArgumentError("both pairs and targets say where to convert to. Give only one of them.")
    if pairs is None:
        usable = [
            name for name in _registry.BUILT_IN if _registry.is_installed(name) and not (on_host and name == "cupy")
        ]
        sources = usable if sample is None else [sample.source]
        if targets is None:
            return [(a, b) for a in sources for b in usable if a != b] or [("numpy", "numpy")]
        for name in (chosen := as_list(targets)):
            _check_installed(name)
        return list(itertools.product(sources, chosen))
    parsed = [tuple(pair.split(":") if isinstance(pair, str) else pair) for pair in as_list(pairs)]
    for pair in parsed:
        if len(pair) != 2:
            raise InvalidArgumentError(f"{':'.join(pair)!r} is not a pair. Write source:target, as in numpy:torch.")
        for name in pair[1:] if sample is not None and pair[0] == sample.source else pair:
            _check_installed(name)
    return [(source, target) for source, target in parsed]


def check_devices(devices: list[str], backends: set[str]) -> None:
    """Refuse a device that none of the backends can use."""
    for device in devices:
        parsed = _devices.from_text(device)
        if parsed is not None and parsed.is_host:
            continue
        errors = []
        for name in backends:
            try:
                _targets.resolve(name, device)
            except DeviceError as error:
                errors.append(error)
        if errors and len(errors) == len(backends):
            raise errors[0]


def _input_names(inputs: Any) -> list[str]:
    missing = {name: needed for name, (*_, needed) in INPUTS.items() if needed and not importlib.util.find_spec(needed)}
    names = []
    for name in as_list(inputs):
        check_choice("input", name, (*INPUTS, "all"))
        if name in missing:
            raise InvalidArgumentError(f"the input {name!r} needs {missing[name]}. Run: pip install {missing[name]}")
        names += [each for each in INPUTS if each not in missing] if name == "all" else [name]
    return names


def _extents(
    kind: Array, layout: str, dtype: str, sizes: list[int], shapes: list[tuple[int, ...]]
) -> list[tuple[int, str]]:
    """The size and shape of each input to generate."""
    if shapes and not kind.arrays_of_shape:
        raise InvalidArgumentError(
            f"a {layout} input cannot be given a shape. Give it sizes, or pass one as the sample."
        )
    for shape in shapes:
        _inputs.stored_shape(layout, shape)
    element = _dtypes.resolve(dtype).itemsize * kind.arrays_of_shape
    return [(size, "") for size in sizes] + [(math.prod(s) * element, _inputs.spell_shape(s)) for s in shapes]


def generated_cases(chosen: dict[str, list[Any]], pairs: list[tuple[str, str]], devices: list[str]) -> list[Case]:
    shapes = list(map(_inputs.parse_shape, chosen["shapes"]))
    sizes = [] if shapes and chosen["sizes"] == _GENERATED["sizes"] else list(map(_inputs.parse_size, chosen["sizes"]))
    dtypes = list(map(_job.numeric_name, chosen["dtypes"]))
    for each in chosen["layouts"]:
        check_choice("layout", each, _inputs.LAYOUTS)
    cases = []
    for layout, source, _ in map(INPUTS.__getitem__, _input_names(chosen["inputs"])):
        for pair, device, dtype, each in itertools.product(
            pairs, devices, dtypes, [layout] if layout else chosen["layouts"]
        ):
            cases += [
                Case(source or pair[0], pair[1], size, dtype, each, device, shape)
                for size, shape in _extents(kind_of(each), each, dtype, sizes, shapes)
            ]
    return [case for case in dict.fromkeys(cases) if kind_of(case.layout).can_exist(case)]


def take_sample(sample: Any, chosen: dict[str, list[Any]]) -> Sample:
    """Pack an array, a tree or a file's array, if nothing in `chosen` asks for generated inputs too."""
    for name, default in _GENERATED.items():
        if chosen[name] != default:
            remedy = "To cast it, use the option dtype" if name == "dtypes" else "Leave out one of them"
            raise InvalidArgumentError(f"{name} describes generated inputs, and a sample takes their place. {remedy}.")
    return _sample.take(_npy.load(sample) if isinstance(sample, str | os.PathLike) else sample)


def sample_cases(sample: Sample, pairs: list[tuple[str, str]], devices: list[str], x64: bool) -> list[Case]:
    return [sample.case(*pair, device, x64) for pair in pairs for device in devices]


def check_sparse(cases: list[Case], options: _job.Options) -> None:
    """Refuse the options whose result the benchmark cannot judge."""
    layouts = {case.layout for case in cases}
    if "sample" in layouts and "sparse" in options:
        raise InvalidArgumentError("only a sample's dense arrays are measured. Leave out the option sparse.")
    if "sparse" in layouts and ("order" in options or options.get("sparse") is False):
        raise InvalidArgumentError(
            "the sparse input stays sparse, so order and sparse=False do not apply. Leave them out."
        )


def held_bytes(case: Case, sample: Sample | None, options: _job.Options) -> int:
    """The memory that the case's input or its result takes, whichever is more."""
    widest = max((_dtypes.resolve(name).itemsize for name in _job.cast_dtypes(options)), default=0)
    if sample is not None:
        return max(sample.nbytes, len(sample.pickled), sample.elements * widest)
    dtype = _dtypes.resolve(case.dtype)
    return max(kind_of(case.layout).held_bytes(case.size, dtype), case.size // dtype.itemsize * widest)
