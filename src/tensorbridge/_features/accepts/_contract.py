"""What the author of an `accepts` function declared."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core._errors import BridgeError, InvalidArgumentError
from ..._runtime._executor import ATOMS
from ..._sources import _literals, _tables, reader_of
from ...backends import _registry
from ._requests import Requests

WRITTEN_AT_ONCE = ("writable", "flagged")  # the access of frameworks whose host arrays change as they are assigned to
_LITERALS = (int, float, complex, list, tuple, range, np.generic, bytearray)


def is_literal(value: object) -> bool:
    """Whether arrays= makes an array of `value`: it is not one yet, nor text, and `convert` takes it."""
    if isinstance(value, _LITERALS):
        return True
    kind = type(value)
    if kind in ATOMS or kind is dict or hasattr(kind, "__array__") or isinstance(value, str):
        return False
    return (_literals.is_literal(kind) or _tables.is_table(kind)) and not reader_of(value).is_array


class Role(enum.Enum):
    """What a contract says of an argument. Of most it says nothing."""

    IGNORED = "ignore"
    ARRAY = "arrays"
    LENT = "inplace"


class _Roles(dict[int | str, Role | None]):
    """The role of each argument by its position or keyword."""

    def __init__(self, by_name: dict[str, Role], positional: list[str], variadic: str) -> None:
        super().__init__(by_name.items())
        self.update({n: by_name.get(name) for n, name in enumerate(positional)})
        self._variadic = by_name.get(variadic)

    def __missing__(self, key: int | str) -> Role | None:
        return None if isinstance(key, str) else self._variadic


class Contract:
    """A function, its framework, and the arguments of its decorator, checked against its signature."""

    # What only our own functions can promise.
    only_read: frozenset[str] = frozenset()  # arguments that it neither writes to nor keeps
    is_pure = False  # it changes nothing but the random state
    is_seeded = False  # its arguments decide what it draws
    without_samples = "Declare them with @accepts(..., result_shapes=...)"

    has_warned_of_write = False

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str,
        *,
        options: dict[str, Any],
        grad: bool = False,
        vjp: Callable[..., Any] | None = None,
        detach: bool = False,
        arrays: frozenset[str] = frozenset(),
        mixed: str = "raise",
        follow: str | None = None,
        inplace: frozenset[str] = frozenset(),
        ignore: frozenset[str] = frozenset(),
        result_shapes: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.backend, self.vjp, self.detach = function, backend, vjp, detach
        self.is_differentiable = grad or vjp is not None
        self.arrays, self.mixed, self.follow = arrays, mixed, follow
        self.inplace, self.ignore, self.result_shapes = inplace, ignore, result_shapes
        self.requests = Requests(backend, options)
        self.options, self.literal_options = self.requests.options, options
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.is_coroutine = inspect.iscoroutinefunction(function)
        self.converts_native = bool(self.options.keys() - {"sync", "donate", "unsupported"})
        self.changes_native = self.converts_native or ((detach or vjp is not None) and backend != "numpy")
        self.untouched_types: set[type] = set(ATOMS)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some functions written in C have none
            parameters = []
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        self.is_method = self._positional[:1] in (["self"], ["cls"])
        self._check(parameters)
        roles = {Role.IGNORED: ignore, Role.ARRAY: arrays, Role.LENT: inplace}
        by_name = {name: role for role, names in roles.items() for name in names}
        self.roles = _Roles(by_name, self._positional, self._variadic)
        if self.is_method:
            self.roles[0] = Role.IGNORED

    def __getstate__(self) -> dict[str, Any]:
        """Without what calls have taught it, whose types and programs another process may not have."""
        state = {name: value for name, value in vars(self).items() if name != "compiled_vjp"}
        return state | {"untouched_types": set(ATOMS)}

    @functools.cached_property
    def compiled_vjp(self) -> Any:
        """A quicker way to the function's pullback, if its own framework has compiled it."""
        return None if self.vjp else _registry.get(self.backend)._tape_hooks().compiled_vjp(self.function)

    @functools.cached_property
    def shares_loans(self) -> bool:
        """Whether the function can write to the caller's own memory, and has done so when it returns."""
        can = _registry.get(self.backend).capabilities()
        is_at_once = can.access in WRITTEN_AT_ONCE and _registry.is_built_in(self.backend)
        return is_at_once and not self.options.get("copy") and self.options.get("device") is None

    def _check(self, parameters: list[inspect.Parameter]) -> None:
        names = [p.name for p in parameters]
        unknown = {self.follow, *self.arrays, *self.inplace, *self.ignore} - {None, *names}
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            problem = f"it has no argument {unknown.pop()!r}. Name one of: {', '.join(names)}"
        elif clash := self.ignore & {self.follow, *self.arrays, *self.inplace}:
            problem = f"{set(clash).pop()!r} is both ignored and used. Take it out of ignore="
        elif clash := self.arrays & self.inplace:
            problem = f"a write to {set(clash).pop()!r} would be lost if it came as a list. Take it out of arrays="
        elif self.options.get("part") is not None:
            problem = (
                "it cannot know how a result of local parts is split, or sum their gradients. Leave out part=, and "
                'convert the arguments and results yourself, with part="local"'
            )
        elif inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            problem = "it is a generator. Decorate the function that computes each item"
        elif self.is_differentiable and (self.is_coroutine or self.inplace):
            problem = "a gradient goes with neither async nor inplace=. Decorate a plain function inside it"
        else:
            return
        raise InvalidArgumentError(f"cannot decorate {self.name}: {problem}.")

    def name_of(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self._positional[key] if key < len(self._positional) else self._variadic

    def has_literals(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an argument that arrays= names has come as a list or a number."""
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, value in arguments:  # noqa: SIM110 (a generator costs more)
            if self.name_of(key) in self.arrays and is_literal(value):
                return True
        return False

    def advise(self, error: RuntimeError, arrays: Sequence[Any]) -> None:
        """Add a remedy to torch's complaint that labels are not int64, which JAX, for one, does not hold by default."""
        words = error.args[0] if len(error.args) == 1 and self.backend == "torch" else None
        is_about_labels = isinstance(words, str) and ("Long" in words or "int64" in words) and "@accepts" not in words
        if is_about_labels and any(str(getattr(x, "dtype", None)) == "torch.int32" for x in arrays):
            remedy = 'Widen them with @accepts(..., dtype={"integral": "int64"}), or with x.long() inside'
            error.args = (f"{words}\n{self.name} was given int32 arrays. {remedy}.",)

    def locate(self, error: BridgeError, argument: str) -> BridgeError:
        return type(error)(f"in argument {argument} of {self.name}: {error}")

    def locate_result(self, error: BridgeError, index: int) -> BridgeError:
        return type(error)(f"at the result of {self.name}: {error}")
