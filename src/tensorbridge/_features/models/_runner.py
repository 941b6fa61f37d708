"""Running a module on other tensors than its own, so that its Python state acts as it does in torch.

Every run starts from a snapshot of that state, and the changes that it makes are then kept or thrown away:

| Run | Is of | Starts from | Its changes are |
| --- | --- | --- | --- |
| eager | the module itself | the present | kept |
| in a graph | a copy, as the user's thread may go on | the trace, and what the module has written since | kept |
| a sample run or a rerun | a copy | where the run that it stands for starts | thrown away |

A first run is watched, and shows when the other of the two must run instead (`_Habits`).
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ..._core._errors import BridgeError, GradientError, InvalidArgumentError
from ...backends._torch import _autodiff, _modules
from ...backends._torch._journal import Journal
from ..trees._tree import FlatTree
from ._snapshot import Items, Snapshot, as_dict, read
from ._stage import ABSENT, Change, Stage

Tensors = dict[str, Any]

_NO_CHECKPOINTS = (
    "this module uses checkpointing or other saved-tensor hooks, and also reaches its own layers through a global "
    "variable or torch.compile, so a checkpoint would run again on the wrong parameters. Turn checkpointing off, or "
    "reach the layers through self."
)
_MOST_HABITS = 64
_NOTHING = Snapshot(())
_locks: dict[int, Any] = {}  # by the module's id, as two functions may be made of one module


class _Habits(NamedTuple):
    """What a watched run has shown."""

    written: frozenset[str]  # the parameters that it writes to, which must be copied for it
    in_place: bool  # a checkpoint needs a copy, which keeps its tensors; a global variable needs the module itself


class _State(NamedTuple):
    """A module at one moment."""

    snapshot: Snapshot
    names: dict[int, str]  # of its own tensors, by their ids
    settings: tuple[Any, ...]  # what its habits may depend on: `training`, other switches, and the code of its hooks


class _Outcome(NamedTuple):
    result: Any
    buffers: Tensors
    changes: list[Change]
    left: list[Any]  # the new tensors in the changes


class Runner:
    """All that the calls of one function share."""

    def __init__(self, module: Any, method: str | None) -> None:
        self.tensors, self.module = _modules.ModuleTensors(module), module
        if method is not None and not (isinstance(method, str) and callable(_attribute(module, method))):
            raise InvalidArgumentError(
                f'{type(module).__name__} has no method {method!r}. Pass the name of one, as in method="encode".'
            )
        self.method = method
        if id(module) not in _locks:
            weakref.finalize(module, _locks.pop, id(module), None)
        self.lock = _locks.setdefault(id(module), threading.RLock())
        self.habits: dict[Any, _Habits] = {}
        self.traces: weakref.WeakSet[ModuleCall] = weakref.WeakSet()
        self._latest: _State | None = None

    def state(self) -> _State:
        with self.lock:
            if self._latest is None or not self._latest.snapshot.is_current():
                snapshot = Snapshot([self.module])
                attributes = [vars(x).values() for x in snapshot.objects if isinstance(x, torch.nn.Module)]
                flags = [x for values in attributes for x in values if type(x) is bool]
                code = frozenset(x.__code__ for x in snapshot.found.values() if type(x) is FunctionType)
                self._latest = _State(snapshot, self.tensors.names_by_id(), (bytes(flags), code))
            return self._latest

    def call(self, objects: Sequence[Any]) -> ModuleCall:
        """Begin a call whose arguments have these `objects` among their leaves."""
        for x in objects:
            if isinstance(x, Unavailable):
                x.refuse()
        return ModuleCall(self, objects)


def _attribute(module: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return None


class ModuleCall:
    """One call of the function. Eagerly it has one run, and if it is traced, one for each execution of the graph."""

    def __init__(self, runner: Runner, objects: Sequence[Any]) -> None:
        self._runner, self._state = runner, runner.state()
        self._start = self._state.snapshot  # of the latest run
        self._arguments = Snapshot(objects, known=self._start.found) if objects else _NOTHING
        self._written: dict[int, set[str | None]] = {}  # the names that runs have assigned, by their holder's id
        self._changes_arguments = False
        self._eager_runs = 0
        self._has_returned = False

    def finish(self, result: Any) -> Any:
        """Give the call's result, without the objects whose tensors are not those of this call."""
        self._has_returned = True
        if not self._eager_runs:
            with self._runner.lock:
                self._runner.traces.add(self)
        if self._changes_arguments and self._eager_runs != 1:
            raise _changed_arguments()
        tree = FlatTree(result)
        if not tree.unopened_types:
            return result
        known, lost = {*self._start.found, *self._arguments.found}, []
        for n, leaf in enumerate(tree.leaves):
            tensors = Snapshot([leaf], known).tensors if type(leaf) in tree.unopened_types else []
            _modules.mark_as_carrying(tensors)
            if tensors and (self._eager_runs != 1 or not all(map(_modules.has_values, tensors))):
                lost.append(n)
        return tree.replace(lost, [Unavailable(type(tree.leaves[n]).__name__) for n in lost]) if lost else result

    def run(self, parameters: Tensors, buffers: Tensors, args: Any, kwargs: Any, is_kept: bool) -> tuple[Any, Tensors]:
        """The module's result, and its buffers afterwards. `parameters` are the caller's memory, and stay unchanged."""
        if not (is_kept and self._written):
            return self._run(parameters, buffers, args, kwargs, is_kept)
        with self._runner.lock:  # a graph may run two at once, and each must start from the other's changes
            self._start = Snapshot([self._runner.module], read=self._read_for_start)
            return self._run(parameters, buffers, args, kwargs, is_kept)

    def _run(self, parameters: Tensors, buffers: Tensors, args: Any, kwargs: Any, is_kept: bool) -> tuple[Any, Tensors]:
        runner, is_eager = self._runner, is_kept and not self._has_returned
        run = _Run(runner, self._state.names, self._start, self._arguments, args, kwargs, is_kept)
        key = self._state.settings, is_eager, torch.is_grad_enabled()
        habits = runner.habits.get(key)
        if habits is None:
            outcome, habits = run.watched(parameters, buffers, prefers_in_place=is_eager)
            if len(runner.habits) >= _MOST_HABITS:
                runner.habits.clear()
            runner.habits[key] = habits
        else:
            outcome = self._run_as_usual(run, key, habits, parameters, buffers)
        if outcome.changes:
            self._deal_with_changes(outcome, parameters, buffers, is_kept)
        self._eager_runs += is_eager
        return outcome.result, outcome.buffers

    def _run_as_usual(self, run: _Run, key: Any, habits: _Habits, parameters: Tensors, buffers: Tensors) -> _Outcome:
        tensors = parameters | {name: parameters[name].clone() for name in habits.written} | buffers
        lent = {name: x._version for name, x in parameters.items() if tensors[name] is x and not x.is_inference()}
        try:
            outcome = run.attempt(tensors, habits.in_place)
        except RuntimeError as error:
            if _NO_CHECKPOINTS not in str(error):
                raise
            self._runner.habits.pop(key, None)
            raise InvalidArgumentError(
                "the module used a checkpoint, which it did not do in its first call. Call it again: it will then run "
                "as a copy, which a checkpoint needs."
            ) from None
        if written := [name for name, version in lent.items() if parameters[name]._version != version]:
            self._runner.habits[key] = habits._replace(written=habits.written.union(written))
            raise InvalidArgumentError(
                f"the module wrote to its parameter {written[0]!r}, which it did not do in its first call, so the "
                "array that was passed for it has changed. Load it again. Later calls will write to a copy."
            )
        return outcome

    def _deal_with_changes(self, outcome: _Outcome, parameters: Tensors, buffers: Tensors, is_kept: bool) -> None:
        changes = outcome.changes
        if any(id(change.holder) in self._arguments.items for change in changes):
            self._changes_arguments = True
            if is_kept and self._has_returned:
                raise _changed_arguments()
        # A cache in a buffer that has grown goes with attributes, which must not be kept without it.
        if any(outcome.buffers[name].shape != x.shape for name, x in buffers.items()):
            return
        if not is_kept:
            return self._learn(changes)
        if not all(map(_modules.has_values, outcome.left)):
            raise InvalidArgumentError("the module keeps a tensor of a whole batch. Call it row by row.")  # vmap does
        _modules.separate(outcome.left, parameters.values())
        _modules.mark_as_carrying(outcome.left)
        with self._runner.lock:
            late = [x for x in changes if not self._is_written(x) and not x.starts_from_present()]
            for call in (self, *self._runner.traces):
                call._learn(changes)
            if late and self._has_returned:
                raise InvalidArgumentError(
                    f"the module wrote to {late[0].name or 'a ' + type(late[0].holder).__name__}, which other code has "
                    "changed since the call was traced. Call it again: later calls will start from its present value."
                )
            for change in changes:
                change.apply()

    def _learn(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if id(change.holder) in self._state.snapshot.items and not self._is_written(change):
                # Where the user puts an empty list in the place of one that the module fills, it must fill that.
                for holder, name in (change[:2], *self._state.snapshot.slots_above(change.holder)):
                    self._written.setdefault(id(holder), set()).add(name)

    def _is_written(self, change: Change) -> bool:
        return not self._written.get(id(change.holder), set()).isdisjoint((None, change.name))

    def _read_for_start(self, holder: Any) -> Items:
        """What the module itself writes is read as it is now, and all else as it was when the call was made."""
        items, names = self._state.snapshot.items.get(id(holder)), self._written.get(id(holder), ())
        if items is None or None in names:
            return read(holder)
        if not names:
            return items
        merged = as_dict(items) | {name: holder.get(name, ABSENT) for name in names}
        merged = {name: x for name, x in merged.items() if x is not ABSENT}
        return [*merged, *merged.values()]


class _Run(NamedTuple):
    """One run of the module, which may take two attempts. An attempt leaves the Python state as it found it."""

    runner: Runner
    names: dict[int, str]
    start: Snapshot
    arguments: Snapshot
    args: Any
    kwargs: Any
    is_kept: bool

    def watched(self, parameters: Tensors, buffers: Tensors, prefers_in_place: bool) -> tuple[_Outcome, _Habits]:
        own, random = [self.start.found.get(key) for key in self.names], _autodiff.random_state()
        own = [x for x in own if x is not None]

        def attempt(in_place: bool) -> tuple[_Outcome, _Habits]:
            tensors = {name: x.clone() for name, x in (parameters | buffers).items()}
            journal = Journal(() if in_place else own)
            try:
                with journal:
                    outcome = self.attempt(tensors, in_place)
                if journal.has_used_avoided and not in_place:
                    raise InvalidArgumentError(_NO_CHECKPOINTS)
            except Exception:
                journal.undo()
                _autodiff.set_random_state(random)
                raise
            self._refuse_own_tensors(outcome.result)
            written = frozenset(name for name in parameters if journal.may_have_written(tensors[name]))
            return outcome, _Habits(written, in_place)

        try:
            return attempt(prefers_in_place)
        except Exception as error:
            if prefers_in_place and _NO_CHECKPOINTS not in str(error):
                raise
            first = error
        try:
            return attempt(not prefers_in_place)
        except RuntimeError as error:
            if _NO_CHECKPOINTS in str(error):  # then the copy failed for a reason of its own
                raise first from None
            raise

    def attempt(self, tensors: Tensors, in_place: bool) -> _Outcome:
        runner, start = self.runner, self.start
        replacements = {key: tensors[name] for key, name in self.names.items()}
        others = [self.arguments] if self.arguments.holders else []
        if not self.is_kept:
            if start.globals:
                others.append(Snapshot(start.globals, known={*start.found, *self.arguments.found}))
            loose = [x for each in (start, *others) for x in each.tensors if id(x) not in self.names]
            replacements |= {id(x): x.clone() for x in loose if not x.requires_grad and _modules.has_values(x)}
        with contextlib.ExitStack() as stack:
            if in_place:
                stack.enter_context(runner.lock)
                stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTS))
            stage = stack.enter_context(Stage(start, replacements, in_place))
            stages = [stage, *(stack.enter_context(Stage(each, replacements, True)) for each in others)]
            module = stage.counterpart(runner.module)
            result = (module if runner.method is None else _attribute(module, runner.method))(*self.args, **self.kwargs)
            places = [runner.tensors.first_places[name] for name in runner.tensors.buffers]
            buffers = {name: getattr(stage.counterpart(owner), key).detach() for owner, key, name in places}
            self._refuse_carried_gradients(result, tensors)
            changes: list[Change] = []
            left: list[Any] = []
            for each in stages:
                # The module's own tensors stay in their places, whatever it assigns there.
                if found := [change for change in each.changes() if id(change.old) not in self.names]:
                    tree = FlatTree(result)
                    result = tree.rebuild(tree.leaves)  # it may be one of the holders, which are about to be put back
                    found, made = each.for_originals(found)
                    changes, left = changes + found, left + made
        return _Outcome(result, buffers, changes, left)

    def _refuse_carried_gradients(self, result: Any, tensors: Tensors) -> None:
        if len(self.start.tensors) <= len(self.names) and not self.arguments.tensors:
            return
        earlier = {x.grad_fn for x in (*self.start.tensors, *self.arguments.tensors)} - {None}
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

    def _refuse_own_tensors(self, result: Any) -> None:
        for node in _modules.graph_of(FlatTree(result).leaves):
            if (name := self.names.get(id(getattr(node, "variable", None)))) is not None:
                raise InvalidArgumentError(
                    f"the module reads its parameter {name!r} from a place that as_function cannot see, such as a "
                    "global variable, so it would ignore the value that was passed. Reach it through self."
                )


def _changed_arguments() -> BridgeError:
    return InvalidArgumentError(
        "the module changes an object among its arguments, such as a cache, which a compiled or batched call cannot "
        "do. Pass the object's tensors in a tuple or a dict, and return the new ones."
    )


class Unavailable:
    """Stands in a compiled or batched call's result for an object that holds tensors, and refuses to be used."""

    __slots__ = ("_kind",)

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that a compiled or batched call could not return>"

    def refuse(self, *ignored: Any) -> Any:
        raise InvalidArgumentError(
            f"a compiled or batched call cannot return the tensors inside a {self._kind}. Have the module return them "
            "in a tuple or a dict."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "dtype"):  # as frameworks ask of any object
            raise AttributeError(name)
        return self.refuse()

    __getitem__ = refuse
