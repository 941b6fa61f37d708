"""One run of a module on other tensors than its own, and what it did."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._core._errors import GradientError, InvalidArgumentError
from ...backends._torch import _autodiff, _modules, _overlaps, _substitutes
from ...backends._torch._journal import Journal
from ..trees._tree import FlatTree
from ._snapshot import Snapshot
from ._stage import Change, Stage

Tensors = dict[str, Any]

NO_CHECKPOINTS = (
    "this module uses checkpointing or other saved-tensor hooks, and also reaches its own layers through a global "
    "variable or torch.compile, so a checkpoint would run again on the wrong parameters. Turn checkpointing off, or "
    "reach the layers through self."
)
_NO_FREEZING = (
    "the module sets requires_grad on a parameter during the call, which it cannot do under a higher derivative, or if "
    "it also writes to that parameter. Use torch.no_grad() or detach() instead."
)


class Habits(NamedTuple):
    """What a watched run has shown."""

    written: frozenset[str]  # the parameters that it writes to, which must be copied for it
    in_place: bool  # a checkpoint needs a copy, which keeps its tensors; a global variable needs the module itself


class State(NamedTuple):
    """A module at one moment."""

    snapshot: Snapshot
    names: dict[int, str]  # of its own tensors, by their ids
    settings: tuple[Any, ...]  # what its habits may depend on: `training`, other switches, and the code of its hooks
    parameters: Tensors
    overlaps: list[_overlaps.Overlap]


class Outcome(NamedTuple):
    result: Any
    buffers: Tensors
    changes: list[Change]
    left: list[Any]  # the new tensors in the changes
    written: list[str]  # the parameters whose `.data` it wrote to


class Run(NamedTuple):
    """One run of the module, which may take two attempts. An attempt leaves the Python state as it found it."""

    runner: Any  # the Runner
    state: State
    start: Snapshot
    arguments: Snapshot
    shared: Snapshot
    trained: set[str]  # the parameters that required a gradient when the call was made
    args: Any
    kwargs: Any
    is_kept: bool

    @property
    def names(self) -> dict[int, str]:
        return self.state.names

    def watched(self, parameters: Tensors, buffers: Tensors, prefers_in_place: bool) -> tuple[Outcome, Habits]:
        own, random = [self.start.found.get(key) for key in self.names], _autodiff.random_state()
        own = [x for x in own if x is not None]

        def attempt(in_place: bool, copy: Any = torch.clone) -> tuple[Outcome, Habits]:
            tensors = {name: copy(x) for name, x in (parameters | buffers).items()}
            journal = Journal(() if in_place else own)
            try:
                with journal:
                    outcome = self.attempt(tensors, in_place)
                if journal.has_used_avoided and not in_place:
                    raise InvalidArgumentError(NO_CHECKPOINTS)
            except Exception as error:
                journal.undo()
                _autodiff.set_random_state(random)
                if _NO_FREEZING in str(error) and copy is torch.clone:
                    return attempt(in_place, _substitutes.copy_as_leaf)
                raise
            self._refuse_lost_gradients(outcome.result, parameters)
            written = frozenset(name for name in parameters if journal.may_have_written(tensors[name]))
            return outcome, Habits(written, in_place)

        try:
            return attempt(prefers_in_place)
        except Exception as error:
            if prefers_in_place and NO_CHECKPOINTS not in str(error):
                raise
            first = error
        try:
            return attempt(not prefers_in_place)
        except RuntimeError as error:
            if NO_CHECKPOINTS in str(error):  # then the copy failed for a reason of its own
                raise first from None
            raise

    def attempt(self, tensors: Tensors, in_place: bool) -> Outcome:
        runner, start = self.runner, self.start
        replacements = {key: tensors[name] for key, name in self.names.items()}
        others = [each for each in (self.arguments, self.shared) if each.holders]
        if not self.is_kept:
            if start.globals:
                others.append(Snapshot(start.globals, known={*start.found, *self.arguments.found, *self.shared.found}))
            loose = [x for each in (start, *others) for x in each.tensors if id(x) not in self.names]
            replacements |= {id(x): x.clone() for x in loose if not x.requires_grad and _modules.has_values(x)}
        with contextlib.ExitStack() as stack:
            if not self.is_kept:
                stack.enter_context(_forgetting([x for each in (start, *others) for x in each.memoised]))
            # A shared object is put back before a checkpoint looks at it, just as the module itself is.
            if in_place or any(id(x) in self.names for x in self.shared.tensors):
                stack.enter_context(runner.lock)
                stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(NO_CHECKPOINTS))
            stage = stack.enter_context(Stage(start, replacements, in_place))
            stages = [stage, *(stack.enter_context(Stage(each, replacements, True)) for each in others)]
            result, written = self._call(stage.counterpart(runner.module), tensors)
            places = [runner.tensors.first_places[name] for name in runner.tensors.buffers]
            buffers = {name: getattr(stage.counterpart(owner), key) for owner, key, name in places}
            # Whatever else refers to a buffer that has been replaced keeps the old one.
            if replaced := {name for name, x in buffers.items() if x is not tensors[name]}:
                for each in stages:
                    each.release({key for key, name in self.names.items() if name in replaced})
            buffers = {name: x.detach() for name, x in buffers.items()}
            self._refuse_carried_gradients(result, tensors)
            changes: list[Change] = []
            left: list[Any] = []
            for each in stages:
                # The module's own tensors stay in their places, whatever it assigns there.
                if found := [change for change in each.changes() if not self._is_of_own_place(change)]:
                    tree = FlatTree(result)
                    result = tree.rebuild(tree.leaves)  # it may be one of the holders, which are about to be put back
                    found, made = each.for_originals(found)
                    changes, left = changes + found, left + made
        return Outcome(result, buffers, changes, left, written)

    def _call(self, module: Any, tensors: Tensors) -> tuple[Any, list[str]]:
        method, overlaps = self.runner.method, self.state.overlaps
        function = module if method is None else operator.attrgetter(method)(module)
        guard = _overlaps.refusing_changes(overlaps, tensors) if overlaps and self.is_kept else contextlib.nullcontext()
        parameters = {name: tensors[name] for name in self.state.parameters}
        try:
            with guard, _substitutes.as_parameters(parameters, self.trained) as written:
                return function(*self.args, **self.kwargs), written
        except RuntimeError as error:
            if _substitutes.NOT_A_LEAF in str(error):
                raise GradientError(_NO_FREEZING) from error
            raise

    def _is_of_own_place(self, change: Change) -> bool:
        return id(change.old) in self.names and (id(change.holder), change.name) in self.runner.tensors.slots

    def _refuse_carried_gradients(self, result: Any, tensors: Tensors) -> None:
        others = self.arguments.tensors + self.shared.tensors
        if len(self.start.tensors) <= len(self.names) and not others:
            return
        earlier = {x.grad_fn for x in (*self.start.tensors, *others)} - {None}
        if not earlier:
            return
        given = FlatTree((tensors, self.args, self.kwargs)).leaves
        is_differentiated = any(isinstance(x, torch.Tensor) and x.requires_grad for x in given)
        for node in earlier.intersection(_modules.graph_of(FlatTree(result).leaves)):
            if is_differentiated or _modules.is_carrying(node):
                raise GradientError(
                    "the result depends on a tensor that an earlier call left in an object, such as a cache, and the "
                    "gradient through that tensor would be lost. Return it and pass it on in a tuple or a dict, make "
                    "both calls inside one module, or detach it."
                )

    def _refuse_lost_gradients(self, result: Any, parameters: Tensors) -> None:
        nodes = list(_modules.graph_of(FlatTree(result).leaves))
        if any(map(_modules.is_reentrant_checkpoint, nodes)):  # the graph does not show what is used inside one
            reached = {id(getattr(node, "variable", node)) for node in nodes}
            if any(x.requires_grad and id(x.grad_fn or x) not in reached for x in parameters.values()):
                raise GradientError(
                    "the module uses a checkpoint with use_reentrant=True, which would lose the gradients of the "
                    "parameters inside it. Pass use_reentrant=False."
                )
        for node in nodes:
            if (name := self.names.get(id(getattr(node, "variable", None)))) is not None:
                raise InvalidArgumentError(
                    f"the module reads its parameter {name!r} from a place that as_function cannot see, such as a "
                    "global variable, so it would ignore the value that was passed. Reach it through self."
                )


@contextlib.contextmanager
def _forgetting(memoised: Sequence[Any]) -> Iterator[None]:
    """Empty the caches that the block adds to, as nothing can be taken out of one."""
    misses = [x.cache_info().misses for x in memoised]
    try:
        yield
    finally:
        for x, count in zip(memoised, misses, strict=True):
            if x.cache_info().misses != count:
                x.cache_clear()
