"""What to do about a costly line."""

from __future__ import annotations

import dataclasses

from ..._core._hooks import Cause
from . import _branches
from ._records import FLUSHED_AT_ONCE, READ_AT_ONCE, Site, is_compute_bound

_MANY_CALLS = 20
_SMALL_BYTES = 1 << 16

_DEFER = (
    "Move the code that uses it into a function f, put `with tensorbridge.deferred(f) as log:` around the loop, "
    "and call log(x)."
)
_BY_OP = {
    "print": (
        "Printing needs the values. Put `with tensorbridge.deferred(print) as log:` around the loop, and call log(x)."
    ),
    "format": f"Formatting needs the value. {_DEFER}",
    "bool": "A Python branch needs the value. Use the framework's where or cond, or test only every few steps.",
    "index": "An array is used as a Python index or length. Index an array with it instead, or count in Python.",
    "pickle": (
        "Saving needs the values. Put "
        '`with tensorbridge.deferred(pickle.dump, to="{backend}") as save:` around the loop, and call save(tree, file).'
    ),
    "dlpack": (
        "Another framework needs the finished array. Move the code that uses it into a function f, and call that "
        "through tensorbridge.deferred(f, to=that_framework)."
    ),
    READ_AT_ONCE: f"The result is read at once, so the host waits as if there were no fetch. {_DEFER}",
    FLUSHED_AT_ONCE: (
        "The call is flushed at once, by flush() or the end of its block, so the host waits all the same. "
        "Put the `with` block around the loop, with no flush inside it."
    ),
}
_SCALAR_OPS = ("item", "asscalar", "float", "int", "complex")
_READS = (*_SCALAR_OPS, "print", "format", "np.asarray", "tolist", "numpy", "cpu")
_BY_SITUATION = {
    "checkpoint": (
        "Saving needs the values. Put "
        '`with tensorbridge.deferred(torch.save, to="torch") as save:` around the loop, and call save(state, path). '
        "Pass a module's state_dict(), not the module. The tensors then load on the CPU."
    ),
    "validation": (
        "A distribution checks its arguments on the host. Pass validate_args=False, or call "
        "torch.distributions.Distribution.set_default_validate_args(False) once."
    ),
    "loss scaling": (
        "GradScaler.step reads whether the gradients overflowed. Give the optimizer fused=True, which tests that on "
        "the device, or train in bfloat16 with no scaler. Either changes the rounding."
    ),
    "subscript": (
        "An index with no axes is read as a Python number. Give it one: x[i.reshape(1)] stays on the device, and has "
        "one more axis than x[i]."
    ),
}
_FIXED_SIZE = {"jax": "pass size=", "torch": "state the size (nonzero_static, output_size=, num_classes=)"}
_BY_CAUSE = {
    "upload": (
        "A blocking upload waits for all queued work. Pass non_blocking=True with pinned memory, feed the loop from "
        "tensorbridge.prefetch, or make constants and indices on the device once."
    ),
    "check": "The operator reads a status from the device. Call it less often, or use its _ex form if it has one.",
}


def _shape_fix(site: Site) -> str:
    sized = f", or {_FIXED_SIZE[site.backend]}" if site.backend in _FIXED_SIZE else ""
    return (
        "The result's shape depends on the values, so the host must have them; deferred and fetch cannot help. "
        f"Keep the shape fixed: use where(mask, x, 0) or a masked sum{sized}."
    )


def _library_fix(site: Site, cause: Cause) -> str:
    if cause == "values" and site.op in _READS:
        return (
            f"{site.via} reads an array's values here. If the array is yours, make this call through "
            "tensorbridge.deferred. Otherwise make it less often, as by a longer logging interval."
        )
    if cause == "upload":
        on_a_gpu = " Some libraries turn that on themselves when there is a GPU." if site.kind == "predicted" else ""
        return (
            f"{site.via} makes a blocking upload here. If it is of each batch, feed the loop from "
            f"tensorbridge.prefetch, or look for the library's non_blocking option.{on_a_gpu}"
        )
    need = "a shape that depends on values" if cause == "shape" else "an array's values"
    return f"{site.via} waits for {need} inside this call. Make the call less often, or on more data at a time."


def _special_fix(site: Site, cause: Cause, situation: str) -> str:
    """The remedy that the innermost frames call for, if they do and if it is the user's to apply."""
    if not site.implicit or cause != "values":
        return ""
    if situation == "subscript":
        applies = site.op == "item" and not site.library_filename
    else:
        applies = situation != "checkpoint" or not site.via
    return _BY_SITUATION.get(situation, "") if applies else ""


def _wait_fix(site: Site, cause: Cause) -> str:
    if not site.implicit:
        if cause == "upload":
            return "The upload held up nothing else. If its own time matters, feed the loop from tensorbridge.prefetch."
        if site.via:
            return f"This wait inside {site.via} is meant. If the time matters, make the call less often."
        return "This was asked for. If the time matters, move it out of the loop, or use tensorbridge.deferred."
    if site.via and site.op != "dlpack":
        return _library_fix(site, cause)
    if cause != "values":
        return _shape_fix(site) if cause == "shape" else _BY_CAUSE[cause]
    if site.op in _SCALAR_OPS:
        return f"{site.op}() needs the number now. {_DEFER} For a running total, add the arrays and convert once."
    return _BY_OP.get(site.op, f"The values are needed now. {_DEFER}").format(backend=site.backend)


def _copy_fix(site: Site) -> str:
    if site.via:
        return f"{site.via} copies the array here. If the time matters, make this call less often."
    if site.op.startswith("to_") or site.op == "convert_tree":
        return "tensorbridge.explain() says why it copies; donate=True or writable=False may let it share."
    return f"{site.op}() copies every element. To only read them, take a view with tensorbridge.to_numpy(x)."


def _fix(site: Site, cause: Cause, situation: str) -> str:
    if site.background:
        return "None is needed while this thread keeps up."
    if is_compute_bound(site):
        return "This loop is compute-bound: the host has almost nothing else to do. Speed up the computation instead."
    if special := _special_fix(site, cause, situation):
        return special
    fix = _copy_fix(site) if site.kind == "copy" else _wait_fix(site, cause)
    are_many_and_small = site.count >= _MANY_CALLS and site.nbytes <= site.count * _SMALL_BYTES
    if not are_many_and_small or site.via or cause != "values" or site.op in (*_BY_OP, *_SCALAR_OPS):
        return fix
    noun = "copies" if site.kind == "copy" else "transfers"
    return f"Many small {noun} from one line: collect the arrays, and stack or fetch them in one call. {fix}"


def _cpu_branch(site: Site, cause: Cause) -> str:
    """A warning that a predicted wait may not be one, because a GPU would run other code."""
    if site.kind != "predicted" or not (test := _branches.gpu_test(site.filename, site.lineno)):
        return ""
    both = "x.to(device, non_blocking=True), which does no harm on a CPU" if cause == "upload" else "one form"
    return f"This line depends on `{test}`, and ran as on a CPU, so a GPU may not wait here. For both, write {both}. "


def with_fix(site: Site, cause: Cause, situation: str) -> Site:
    return dataclasses.replace(site, fix=_cpu_branch(site, cause) + _fix(site, cause, situation))
