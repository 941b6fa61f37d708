"""Running the cases to the end whatever the strategies do."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._core import _dtypes
from .._core._errors import BridgeError, InvalidArgumentError, check_choice
from .._core._text import format_bytes
from ..backends import _registry
from . import _cases, _environment, _job, _sample
from ._cases import DEFAULT_SIZES, as_list
from ._extras import require
from ._process import Died, Worker
from ._records import Case, Measurement, Progress
from ._results import Results
from ._sample import Sample
from ._strategies import OPTIONAL, STRATEGIES
from ._timing import check_repeats

_RESERVED = STRATEGIES[:6]  # programs may have given their own strategies the names that came later


def _pack_strategies(names: Any, custom: Mapping[str, Callable[[Any, str], Any]]) -> dict[str, bytes | None]:
    missing = {name: package for name, (module, package) in OPTIONAL.items() if not importlib.util.find_spec(module)}
    chosen = [name for name in STRATEGIES if name not in missing] if names is None else as_list(names)
    packed: dict[str, bytes | None] = {}
    for name in chosen:
        check_choice("strategy", name, (*STRATEGIES, *custom))
        if name in missing and name not in custom:
            raise InvalidArgumentError(f"{name} is not installed. Leave it out, or run: pip install {missing[name]}")
        packed[name] = None
    for name, function in custom.items():
        if name in _RESERVED or not callable(function):
            raise InvalidArgumentError(f"the strategy {name!r} needs a name of its own, and a function(x, target).")
        try:
            packed[name] = require("cloudpickle", "a strategy of your own").dumps(function)
        except BridgeError:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"the strategy {name!r} cannot be sent to the benchmark's process ({error}). Define it in a module."
            ) from error
    return packed


def _run_case(
    worker: Worker,
    case: Case,
    job: tuple[Sample | None, _job.Options],
    strategies: dict[str, bytes | None],
    repeats: int,
    results: Results,
) -> None:
    remaining = dict(strategies)
    rows: dict[str, dict[str, Any]] = {}
    try:
        while remaining:
            try:
                answer = worker.ask((case, *job, remaining, repeats))
            except Died as death:
                if death.strategy in remaining:
                    rows[death.strategy] = {
                        "status": death.status,
                        "detail": death.detail,
                        "nbytes": case.size,
                    }
                    del remaining[death.strategy]
                    continue
                answer = death.detail
            if isinstance(answer, str):
                results.notes.append(f"{case.source}:{case.target} {case.dtype} {case.layout} was skipped: {answer}")
            else:
                rows |= answer
            return
    finally:
        results.measurements += [
            Measurement(**case._asdict(), strategy=name, **rows[name]) for name in strategies if name in rows
        ]


def run(
    *,
    pairs: Iterable[str | tuple[str, str]] | None = None,
    inputs: Iterable[str] = ("array",),
    sizes: Iterable[int | str] = DEFAULT_SIZES,
    dtypes: Iterable[Any] = ("float32",),
    layouts: Iterable[str] = ("dense",),
    devices: Iterable[str] = ("cpu",),
    strategies: Iterable[str] | None = None,
    custom: Mapping[str, Callable[[Any, str], Any]] | None = None,
    repeats: int = 7,
    timeout: float = 60.0,
    progress: Progress | None = None,
    sample: Any = None,
    shapes: Iterable[Any] = (),
    targets: Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Results:
    """Check and time each strategy on each combination of the other arguments.

    Strategies run in another process, so one that aborts or hangs is recorded as such. After Ctrl-C it returns
    what was measured, with `interrupted` set.

    Args:
        pairs: Each is "source:target". By default, all that are installed.
        inputs: What is converted: "array", "list", "pandas", "polars", "pyarrow", "tree", "sparse", "batches", or
            "all" for those whose packages are installed. Lists and tables go to each target of `pairs`.
        sizes: Bytes of values in an input, such as 4096 or "64MiB".
        dtypes: The values' dtypes.
        layouts: Some of `LAYOUTS`. They apply to "array" only.
        devices: Each side of a pair lives there if it can.
        strategies: Some of `STRATEGIES`. By default, all that are installed.
        custom: Your own functions of (input, target name), by name.
        repeats: Timed turns for each row.
        timeout: Seconds without a result after which a strategy has hung.
        progress: Called with (done, total, label) before each case.
        sample: Your own array or tree of arrays, or the path of a .npy file, in place of generated inputs. It keeps
            its framework, device and strides, unless `pairs` names another source or `devices` a GPU.
        shapes: Shapes such as (32, 3, 224, 224), in place of the default sizes.
        targets: Where to convert to, in place of `pairs`: from the sample, or else from all that are installed.
        options: Those of `convert`, such as `{"dtype": "float32", "order": "C"}`. They say what the right result
            is, for every strategy.
    """
    check_repeats(repeats)
    if not 0 < timeout < math.inf:
        raise InvalidArgumentError(f"timeout={timeout!r} is not allowed. Pass a positive number of seconds.")
    job = _job.normalise({} if options is None else options)
    shape_list = [shapes] if isinstance(shapes, str) else list(shapes)
    given = {"inputs": inputs, "sizes": sizes, "dtypes": dtypes, "layouts": layouts}
    chosen = {name: as_list(values) for name, values in given.items()} | {"shapes": shape_list}
    taken = None if sample is None else _cases.take_sample(sample, chosen)
    packed = _pack_strategies(strategies, custom or {})
    if strategies is None and taken is None and not job and packed["bridge-auto"] is None:
        del packed["bridge-auto"]  # it would only repeat bridge-share or bridge-copy
    device_list = as_list(devices)
    if taken is not None and device_list == ["cpu"]:
        device_list = [taken.device]
    on_host = {*device_list, job.get("device", "cpu")} == {"cpu"}
    pair_list = _cases.choose_pairs(pairs, targets, on_host, taken)
    _cases.check_devices(device_list, {name for pair in pair_list for name in pair if _registry.is_known(name)})
    _cases.check_devices([job.get("device", "cpu")], {target for _, target in pair_list})
    x64 = any(name in _dtypes.NARROWER for name in _job.cast_dtypes(job))
    if taken is None:
        cases = _cases.generated_cases(chosen, pair_list, device_list)
        x64 = x64 or any(case.dtype in _dtypes.NARROWER for case in cases)
    else:
        x64 = x64 or _sample.jax_has_x64()  # a sample is narrowed as it is in the user's program
        cases = _cases.sample_cases(taken, pair_list, device_list, x64)
    cases = [case._replace(options=_job.spell(job)) for case in cases]
    if not cases or not packed:
        raise InvalidArgumentError(
            "there is nothing to measure. Choose at least one of everything; only numpy has every layout as a "
            "source, and MXNet and MLX have no sparse arrays."
        )
    _cases.check_sparse(cases, job)
    _environment.check_fits(max(_cases.held_bytes(case, taken, job) for case in cases))

    environment = {"JAX_ENABLE_X64": str(int(x64))} if x64 or taken is not None else {}
    if on_host and not any("cupy" in pair for pair in pair_list):
        environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}  # or constructors would use a GPU
    results, worker = Results(_environment.describe()), Worker(environment, timeout)
    try:
        for done, case in enumerate(cases):
            if progress is not None:
                progress(done, len(cases), f"{case.source}:{case.target} {format_bytes(case.size)} {case.layout}")
            _run_case(worker, case, (taken, job), packed, repeats, results)
    except KeyboardInterrupt:
        results.interrupted = True
    finally:
        worker.close()
    if not results.measurements and not results.notes and not results.interrupted:
        results.notes.append("None of the strategies applies to these cases. Leave out `strategies` to try them all.")
    results.notes = as_list(results.notes)
    return results
