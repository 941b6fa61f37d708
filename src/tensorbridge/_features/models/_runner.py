"""Running a module on other tensors than its own, so that its Python state acts as it does in torch.

Every run starts from a snapshot of that state, and the changes that it makes are then kept or thrown away:

| Run | Is of | Starts from | Its changes are |
| --- | --- | --- | --- |
| eager | the module itself | the present | kept |
| in a graph | a copy, as the user's thread may go on | the trace, and what the module has written since | kept |
| a sample run or a rerun | a copy | where the run that it stands for starts | thrown away |

A first run is watched, and shows when the other of the two must run instead (`Habits`).
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch

from ..._core._errors import BridgeError, InvalidArgumentError
from ...backends._torch import _modules, _overlaps, _substitutes
from ..trees._tree import FlatTree
from ._run import NO_CHECKPOINTS, Habits, Outcome, Run, State, Tensors
from ._snapshot import Snapshot
from ._written import Written, announce

_MOST_HABITS = 64
_NOTHING = Snapshot(())
_locks: dict[int, Any] = {}  # by the module's id, as two functions may be made of one module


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
        self.habits: dict[Any, Habits] = {}
        self._written = Written(_NOTHING)
        self._latest: State | None = None

    def state(self) -> State:
        with self.lock:
            if self._latest is None or not self._latest.snapshot.is_current():
                snapshot, names = Snapshot([self.module], defers=True), self.tensors.names_by_id()
                attributes = [vars(x).values() for x in snapshot.objects if isinstance(x, torch.nn.Module)]
                flags = [x for values in attributes for x in values if type(x) is bool]
                code = frozenset(x.__code__ for x in snapshot.found.values() if type(x) is FunctionType)
                parameters = {name: self.tensors[name] for name in self.tensors.parameters}
                overlaps = _overlaps.find(snapshot.tensors, names)
                self._latest = State(snapshot, names, (bytes(flags), code), parameters, overlaps)
                self._written.keep_for_function(snapshot)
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
        self._arguments = Snapshot(objects, known=self._start.found, defers=True) if objects else _NOTHING
        self._shared: Snapshot | None = None  # at the start of the latest run that was kept
        self._written = Written(self._start)
        self._trained = {name for name, x in self._state.parameters.items() if x.requires_grad}
        self._hooks = _substitutes.hooks_of(self._state.parameters)
        self._changes_arguments = False
        self._eager_runs = 0
        self._has_returned = False

    def finish(self, result: Any) -> Any:
        """Give the call's result, without the objects whose tensors are not those of this call."""
        self._has_returned = True
        if not self._eager_runs:
            self._written.keep_for_trace()
        if self._changes_arguments and self._eager_runs != 1:
            raise _changed_arguments()
        tree = FlatTree(result)
        if not tree.unopened_types:
            return result
        known, lost = {*self._start.found, *self._arguments.found}, []
        known.update(map(id, (*self._start.shared, *self._arguments.shared)))
        for n, leaf in enumerate(tree.leaves):
            tensors = Snapshot([leaf], known).tensors if type(leaf) in tree.unopened_types else []
            _modules.mark_as_carrying(tensors)
            if tensors and (self._eager_runs != 1 or not all(map(_modules.has_values, tensors))):
                lost.append(n)
        return tree.replace(lost, [Unavailable(type(tree.leaves[n]).__name__) for n in lost]) if lost else result

    def run(self, parameters: Tensors, buffers: Tensors, args: Any, kwargs: Any, is_kept: bool) -> tuple[Any, Tensors]:
        """The module's result, and its buffers afterwards. `parameters` are the caller's memory, and stay unchanged."""
        if not ((is_kept and self._written) or self._start.shared or self._arguments.shared):
            return self._run(parameters, buffers, args, kwargs, is_kept, _NOTHING)
        with self._runner.lock:  # a graph may run two at once, and each must start from the other's changes
            if is_kept and self._written:
                self._start = Snapshot([self._runner.module], read=self._written.read, defers=True)
            shared = self._shared
            if is_kept or shared is None:
                roots = [*self._start.shared, *self._arguments.shared]
                shared = Snapshot(roots, known={*self._start.found, *self._arguments.found}) if roots else _NOTHING
            if is_kept:
                self._shared = shared
            return self._run(parameters, buffers, args, kwargs, is_kept, shared)

    def _run(
        self, parameters: Tensors, buffers: Tensors, args: Any, kwargs: Any, is_kept: bool, shared: Snapshot
    ) -> tuple[Any, Tensors]:
        runner, is_eager = self._runner, is_kept and not self._has_returned
        parameters = _substitutes.distinct(parameters)
        for name, hooks in self._hooks.items():
            _substitutes.add_hooks(parameters[name], hooks)
        run = Run(runner, self._state, self._start, self._arguments, shared, self._trained, args, kwargs, is_kept)
        is_differentiated = any(x.requires_grad for x in parameters.values())
        key = self._state.settings, is_eager, torch.is_grad_enabled(), is_differentiated
        habits = runner.habits.get(key)
        if habits is None:
            outcome, habits = run.watched(parameters, buffers, prefers_in_place=is_eager)
            if other := runner.habits.get((*key[:-1], not is_differentiated)):
                habits = habits._replace(written=habits.written | other.written)
            if len(runner.habits) >= _MOST_HABITS:
                runner.habits.clear()
            runner.habits[key] = habits
        else:
            outcome = self._run_as_usual(run, key, habits, parameters, buffers)
        if outcome.changes:
            self._deal_with_changes(outcome, parameters, buffers, is_kept)
        self._eager_runs += is_eager
        return outcome.result, outcome.buffers

    def _run_as_usual(self, run: Run, key: Any, habits: Habits, parameters: Tensors, buffers: Tensors) -> Outcome:
        tensors = parameters | {name: parameters[name].clone() for name in habits.written} | buffers
        lent = {name: x._version for name, x in parameters.items() if tensors[name] is x and not x.is_inference()}
        try:
            outcome = run.attempt(tensors, habits.in_place)
        except RuntimeError as error:
            if NO_CHECKPOINTS not in str(error):
                raise
            self._runner.habits.pop(key, None)
            raise InvalidArgumentError(
                "the module used a checkpoint, which it did not do in its first call. Call it again: it will then run "
                "as a copy, which a checkpoint needs."
            ) from None
        written = [name for name, version in lent.items() if parameters[name]._version != version]
        if written := written + [name for name in outcome.written if name in lent]:
            self._runner.habits[key] = habits._replace(written=habits.written.union(written))
            raise InvalidArgumentError(
                f"the module wrote to its parameter {written[0]!r}, which it did not do in its first call, so the "
                "array that was passed for it has changed. Load it again. Later calls will write to a copy."
            )
        return outcome

    def _deal_with_changes(self, outcome: Outcome, parameters: Tensors, buffers: Tensors, is_kept: bool) -> None:
        changes = outcome.changes
        if any(id(change.holder) in self._arguments.items for change in changes):
            self._changes_arguments = True
            if is_kept and self._has_returned:
                raise _changed_arguments()
        # A cache in a buffer that has grown goes with attributes, which must not be kept without it.
        if any(outcome.buffers[name].shape != x.shape for name, x in buffers.items()):
            return
        if not is_kept:
            return self._written.learn(changes)
        if not all(map(_modules.has_values, outcome.left)):
            raise InvalidArgumentError("the module keeps a tensor of a whole batch. Call it row by row.")  # vmap does
        _modules.separate(outcome.left, parameters.values())
        _modules.mark_as_carrying(outcome.left)
        with self._runner.lock:
            recorded = [x for x in changes if id(x.holder) not in (self._shared or _NOTHING).items]
            late = [x for x in recorded if not self._written.has(x) and not x.starts_from_present()]
            self._written.learn(changes)
            announce(changes)
            if late and self._has_returned:
                raise InvalidArgumentError(
                    f"the module wrote to {late[0].name or 'a ' + type(late[0].holder).__name__}, which other code has "
                    "changed since the call was traced. Call it again: later calls will start from its present value."
                )
            for change in changes:
                change.apply()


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
