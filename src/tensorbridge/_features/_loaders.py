"""What `prefetch` must know about a loader, so that reading ahead in it changes nothing."""

from __future__ import annotations

import copy
import sys
import traceback
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from types import FrameType, GeneratorType, WrapperDescriptorType
from typing import Any

from .._core._errors import BridgeError, InvalidArgumentError
from .._runtime import _sites

# The first of each is the convention of torchdata, `datasets` and Lightning, and the second is Grain's.
STATE_GETTERS = ("state_dict", "get_state")
STATE_SETTERS = ("load_state_dict", "set_state")
ADVANCING = frozenset({"send", "throw", "next", "get_next", "get_next_as_optional"})  # methods of iterators
RESTARTING = frozenset({"reset", "rewind", "close"})  # after these, where an iterator had got to no longer counts

_LIGHTNING = ("lightning", "pytorch_lightning")
_SPLITTERS = (*_LIGHTNING, "accelerate")

State = dict[str, Any]  # by getter, what it returned or the exception that it raised

_closed_early: weakref.WeakSet[Any] = weakref.WeakSet()
_resumed: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders that a Trainer has rebuilt, until we see the new one


def methods(source: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that `source` has as methods."""
    return [name for name in names if callable(getattr(source, name, None))]


def snapshot(source: Any, getters: Iterable[str]) -> State:
    """The source's state now. An error is kept for whoever asks, as most loops never do."""
    state = {}
    for name in getters:
        try:
            state[name] = copy.deepcopy(getattr(source, name)())  # it may hand out what it goes on changing
        except Exception as error:
            state[name] = error.with_traceback(None)
    return state


def is_plain_iterator(source: Any) -> bool:
    """Whether `iter(source)` only returns `source`. Some loaders return themselves too, but start a new epoch."""
    if not isinstance(source, Iterator):
        return False
    method = type(source).__iter__
    if isinstance(method, WrapperDescriptorType):
        return type(source).__module__ in ("builtins", "itertools", "_io")
    return hasattr(method, "__code__") and method.__code__.co_code == Iterator.__iter__.__code__.co_code


def close_generator(source: Any) -> None:
    """Run what is left of a generator's `with` and `finally` blocks here, on the thread that entered them."""
    if isinstance(source, GeneratorType) and source.gi_frame is not None:
        _closed_early.add(source)
        source.close()


def refuse_if_closed(source: Any) -> None:
    if isinstance(source, GeneratorType) and source in _closed_early:
        raise InvalidArgumentError(
            "cannot prefetch from this generator: an earlier prefetch read ahead in it, and then closed it. "
            "Call prefetch once and keep its result. Each loop over that goes on where the last one stopped."
        )


def read_on_demand(source: Any) -> Container[int]:
    """The calls of `next`, numbered from 0, that must wait until the loop itself makes them.

    These are the last batch and the end. There a sampler draws from its generator again, a loader counts an epoch,
    and Accelerate makes the optimizer step. A loop that stops short, as Lightning's does, must not set them off.
    """
    if _is_accelerates(source) and not _has_known_end(source):
        _sites.warn_once(
            "prefetch converts the batches of this Accelerate loader but does not read ahead, because Accelerate takes "
            "the loader's position for the loop's. A map-style dataset, without dispatch_batches or "
            "use_stateful_dataloader, can be read ahead.",
            RuntimeWarning,
        )
        return range(sys.maxsize)
    if isinstance(source, Sequence):
        return ()
    try:
        length = len(source)
    except Exception:
        return ()
    return length - 1, length


def _is_data_loader(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def _is_accelerates(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderStateMixin", ()))


def _has_known_end(loader: Any) -> bool:
    """Whether one of Accelerate's has exactly `len` batches, sends none to other processes, and saves no position."""
    return (
        type(loader).__name__ == "DataLoaderShard"
        and not isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
        and not getattr(loader, "use_stateful_dataloader", False)
        and not getattr(loader, "skip_batches", 0)
    )


def warn_if_unsharded(source: Any) -> None:
    """Lightning and Accelerate split a DataLoader among processes by building another, and pass over anything else."""
    if not _is_data_loader(source) or _is_accelerates(source) or sys.modules.keys().isdisjoint(_SPLITTERS):
        return
    data, distributed = sys.modules["torch.utils.data"], sys.modules["torch.distributed"]
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return
    if type(getattr(source.batch_sampler, "sampler", None)) in (data.RandomSampler, data.SequentialSampler):
        _sites.warn_once(
            "every process reads all of this DataLoader's dataset: Lightning and Accelerate cannot split a loader that "
            "is inside prefetch. Give it a DistributedSampler, or pass it through accelerator.prepare first.",
            RuntimeWarning,
        )


def class_to_report(source: Any) -> type | None:
    """The class that `isinstance` should take a prefetched `source` for, if not ours.

    To resume, Accelerate rebuilds its loaders by class. Any other becomes a DataLoader that has forgotten the epoch.
    We pass for no other loader, because Lightning and Accelerate would then replace us with a rebuilt one.
    """
    return type(source) if _is_accelerates(source) else None


def is_probe(source: Any, caller: FrameType | None) -> bool:
    """Whether `caller` wants an iterator only to see that there is one, and would not have asked `source` itself.

    Lightning tries `iter` on all but a DataLoader. Opening one draws a seed, which would change every later draw.
    """
    return _runs(caller, "_check_dataloader_iterable", _LIGHTNING) and _is_data_loader(source)


def refuse_if_combined(source: Any, caller: FrameType | None) -> None:
    """Lightning would take a prefetched CombinedLoader for one loader, and never tell its samplers the epoch."""
    if _runs(caller, "_check_dataloader_iterable", _LIGHTNING) and hasattr(source, "flattened"):
        raise BridgeError(  # not a TypeError, which Lightning would replace with its own
            "Lightning cannot use a CombinedLoader that is inside prefetch: it would not reshuffle it or unpack its "
            'batches. Prefetch each loader, as in CombinedLoader({"a": prefetch(a, "torch"), ...}).'
        )


def check_reader(source: Any, name: str, caller: FrameType | None) -> None:
    """Warn or refuse if `caller`, which has asked for attribute `name`, is known to need the loader itself."""
    if caller is not None and caller.f_code.co_name == "<listcomp>":  # before Python 3.12
        caller = caller.f_back
    if name == "dataset" and _runs(caller, "skip_first_batches", ["accelerate"]):
        if _is_in_an_override(caller):
            _resumed.add(source)
        else:
            _warn_of_skipping()
    elif name == "dataset" and _runs(caller, "_resolve_overfit_batches", _LIGHTNING):
        raise InvalidArgumentError(
            "overfit_batches makes Lightning rebuild a loader without its shuffling, which it cannot do inside "
            "prefetch. Pass shuffle=False and no sampler to the DataLoader, or leave out prefetch."
        )
    elif name == "batch_sampler" and _runs(caller, "_get_batch_indices", _LIGHTNING):
        _sites.warn_once(
            "a prediction writer's batch_indices are empty, because Lightning cannot track a loader that is inside "
            "prefetch. Have the dataset give each sample's index, or predict without prefetch.",
            RuntimeWarning,
        )


def _is_in_an_override(caller: FrameType | None) -> bool:
    """Whether the new loader goes to a Trainer's subclass, which may yet prefetch it."""
    return any(
        frame.f_code.co_name == "get_resumed_dataloader" and _sites.package_of(frame) != "transformers"
        for frame, _ in traceback.walk_stack(caller)
    )


def note_prefetched(source: Any) -> None:
    """`source` may be what a Trainer's subclass was given to resume with."""
    for loader in list(_resumed):
        if loader.dataset is getattr(source, "dataset", None):
            _resumed.discard(loader)


def warn_if_resumed_without_us(source: Any) -> None:
    """At a loader's next epoch, it is known that its resumed one was not prefetched."""
    if _resumed and any(loader is source for loader in _resumed):
        _resumed.discard(source)
        _warn_of_skipping()


def _warn_of_skipping() -> None:
    _sites.warn_once(
        "skip_first_batches builds a new loader, whose batches are neither prefetched nor converted. Give it the "
        "loader itself, and prefetch its result. In a Trainer, prefetch the result of get_resumed_dataloader.",
        RuntimeWarning,
    )


def _runs(frame: FrameType | None, function: str, packages: Container[str]) -> bool:
    return frame is not None and frame.f_code.co_name == function and _sites.package_of(frame) in packages
