"""A torch module as a pure function of JAX or TensorFlow."""

from __future__ import annotations

import contextlib
import difflib
import functools
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._core._errors import BridgeError, GradientError, InvalidArgumentError, check_choice
from ..._core._imports import load
from ..._runtime import _compilers
from ..._runtime._api import convert
from ..._sources import is_array
from ...backends import _registry
from ..accepts._arguments import Arguments
from ..accepts._call import Call
from ..accepts._contract import Contract
from ..accepts.crossing._operation import cross
from ..accepts.crossing._reruns import replay_and_roll_back, will_roll_back
from ..accepts.crossing._transforms import dtype_of, is_inexact
from ..trees._convert_tree import convert_tree
from ..trees._tree import FlatTree

Arrays = dict[str, Any]

_PICKLE_VERSION = 1
_seeding = threading.RLock()  # the generators are global, and a graph may run two calls at once


def as_function(
    module: Any,
    to: Literal["jax", "tensorflow"],
    /,
    *,
    method: str | None = None,
    result_shapes: Callable[..., Any] | None = None,
) -> ModuleFunction:
    """Return a torch module as a pure function that JAX or TensorFlow can differentiate, batch and compile.

    With `f = as_function(module, "jax")`, the call is `y, state = f(f.params, f.state, x, seed=0)`. The module's
    parameters and buffers are left as they are until `f.store(params, state)`.

    Args:
        module: A `torch.nn.Module`. Its mode, flags and hooks are read at each call, or when the call is traced.
        to: `"jax"` or `"tensorflow"`.
        method: The name of a method to call instead of the module, such as `"encode"`.
        result_shapes: Spares a traced call the run on sample values. It gets the module's arguments, with an object
            that has `shape` and `dtype` for each array, and returns the module's result with a `(shape, dtype)` for
            each array.
    """
    check_choice("to", to, ("jax", "tensorflow"))
    if result_shapes is not None and not callable(result_shapes):
        raise InvalidArgumentError(
            f"result_shapes is a {type(result_shapes).__name__}. Pass a function of the module's arguments, such as "
            "lambda x: (x.shape, x.dtype)."
        )
    return ModuleFunction(module, to, method, result_shapes)


class _Contract(Contract):
    only_read = frozenset({"params", "frozen", "seed"})
    is_pure = True
    without_samples = "Declare them with as_function(..., result_shapes=...)"


@_compilers.opaque
class ModuleFunction:
    """What `as_function` returns.

    Attributes:
        params: Copies of the parameters that require a gradient, by torch's names. A tied one has its first name.
        state: Copies of the buffers and the frozen parameters, likewise.
    """

    params: Arrays
    state: Arrays

    def __init__(
        self,
        module: Any,
        to: str,
        method: str | None = None,
        result_shapes: Callable[..., Any] | None = None,
        trained: Sequence[str] | None = None,
    ) -> None:
        self._torch, self._caller = _registry.get("torch"), _registry.get(to)
        self._runner, self._result_shapes = load("._runner", __package__).Runner(module, method), result_shapes
        self._tensors = tensors = self._runner.tensors
        own = {name: tensors[name] for name in tensors.first_places}
        if trained is None:
            trained = [name for name in tensors.parameters if own[name].requires_grad]
        chosen = set(trained)
        self._frozen = [name for name in tensors.parameters if name not in chosen]
        self._names = {"params": list(trained), "state": [*self._frozen, *tensors.buffers]}
        self._forms = {name: (tuple(x.shape), dtype_of(x), x.dtype) for name, x in own.items()}
        self._devices = {name: x.device for name, x in own.items()}
        self._is_spread = len(set(self._devices.values())) > 1
        device = next(iter(self._devices.values()), None)
        self._options = {} if device is None else {"device": str(device)}
        self.__name__ = type(module).__name__ + (f".{method}" if method else "")
        self._contract = functools.cache(self._contract_for)
        self._read_module()

    def __repr__(self) -> str:
        return f"<{self.__name__} as a function of {self._caller.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        runner = self._runner
        made_from = runner.module, self._caller.name, runner.method, self._result_shapes, self._names["params"]
        return _unpickle, (_PICKLE_VERSION, made_from, convert_tree((self.params, self.state), "numpy", sync="allow"))

    def _read_module(self) -> None:
        with self._runner.lock:
            own = {part: {name: self._tensors[name].data for name in names} for part, names in self._names.items()}
        self.params, self.state = convert_tree(own, self._caller.name, copy=True, sync="allow").values()

    def __call__(
        self, params: Mapping[str, Any], state: Mapping[str, Any], /, *args: Any, seed: Any = None, **kwargs: Any
    ) -> tuple[Any, Arrays]:
        """Run the module, and return its result and the new state.

        Args:
            params: Arrays like `self.params`. They are differentiated, as are the arguments.
            state: Arrays like `self.state`. They get no gradient.
            seed: An integer, an integer array or a JAX key, which decides all that the module draws. With None, it
                draws from torch's global generator.
        """
        caller = self._caller
        params, state = self._checked("params", params), self._checked("state", state)
        given = params, state, args, kwargs, self._checked_seed(seed)
        tree = FlatTree(given)
        params, state, args, kwargs, seed = self._in_caller(tree) or given
        module_call = self._runner.call([x for x in tree.leaves if type(x) in tree.unopened_types])
        frozen, buffers = (
            {name: caller._tape_hooks().stop_gradient(state[name]) for name in names}
            for names in (self._frozen, self._tensors.buffers)
        )
        contract = self._contract(seed is not None, "int64" in caller.capabilities().narrowing)
        arguments = params, frozen, buffers, seed, args, kwargs, module_call
        call = Call(Arguments(contract, arguments, {}))
        if call.is_native:  # there is no array at all
            return convert_tree(contract.function(*arguments), caller.name)
        result, buffers = cross(call, call.is_traced())
        result = module_call.finish(result)
        return result, frozen | {name: caller._tape_hooks().stop_gradient(x) for name, x in buffers.items()}

    def store(self, params: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> None:
        """Write `params` and `state` into the module's own tensors, and refresh `self.params` and `self.state`.

        If a leaf does not fit, nothing is written.
        """
        given = {"params": self._checked("params", params)}
        if state is not None:
            given["state"] = self._checked("state", state)
        converted = convert_tree(given, "torch", writable=False, sync="allow")
        with self._runner.lock:
            self._tensors.store(converted["params"] | converted.get("state", {}))
        self._read_module()

    # On the caller's side.

    def _checked(self, part: str, given: Any) -> Arrays:
        """In the module's order, which JAX does not keep."""
        names = self._names[part]
        if not isinstance(given, Mapping):
            raise InvalidArgumentError(
                f"{part} for {self.__name__} is a {type(given).__name__}, not a dict of arrays by torch's names. "
                f"Start from f.{part}, and call f(params, state, *args)."
            )
        missing = [name for name in names if name not in given]
        if len(given) + len(missing) > len(names):
            extra = next(name for name in given if name not in names)
            raise self._misfit(part, extra, self._why_extra(part, extra, missing))
        if missing:
            raise self._misfit(part, missing[0], f"is missing. Start from f.{part}, which has every leaf")
        narrowing = self._caller.capabilities().narrowing
        for name in names:
            x, (shape, dtype, _) = given[name], self._forms[name]
            if not hasattr(x, "shape") or not hasattr(x, "dtype"):
                raise self._misfit(part, name, f"is a {type(x).__name__}. Pass an array of shape {shape}")
            if x.shape != shape:
                raise self._misfit(part, name, f"has shape {x.shape}, and the module's has {shape}. Pass that shape")
            if (found := dtype_of(x)) != dtype and found.name != narrowing.get(dtype.name):
                remedy = "Cast it, or cast the module before as_function"
                raise self._misfit(part, name, f"has dtype {found}, and the module's has {dtype}. {remedy}")
        return {name: given[name] for name in names}

    def _misfit(self, part: str, name: Any, problem: str) -> BridgeError:
        return InvalidArgumentError(f"{part}[{name!r}] does not fit {self.__name__}: it {problem}.")

    def _why_extra(self, part: str, name: Any, missing: Sequence[str]) -> str:
        if name in self._tensors.aliases:
            return f"is tied to {self._tensors.aliases[name]!r}, which stands for both. Leave it out"
        if name in self._forms:
            return f"belongs in {'state' if part == 'params' else 'params'}. Move it there"
        similar = difflib.get_close_matches(str(name), missing, 1)
        return "is not in the module. " + (f"Rename it to {similar[0]!r}" if similar else "Leave it out")

    def _checked_seed(self, seed: Any) -> Any:
        if self._caller.name == "jax" and _registry.find(seed) is self._caller:
            jax = load("jax")
            if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
                return jax.random.key_data(seed)
        if seed is None or type(seed) is int or (hasattr(seed, "dtype") and dtype_of(seed).kind in "iu"):
            return seed
        raise InvalidArgumentError(f"seed={seed!r} is not a seed. Pass an integer, an integer array or a JAX key.")

    def _in_caller(self, tree: FlatTree) -> Any:
        """The tree with every array in the caller's framework, or None if it is so. A batch may come as NumPy's."""
        caller = self._caller
        others = [
            n
            for n, x in enumerate(tree.leaves)
            if _registry.find(x) is not caller and is_array(x) and not isinstance(x, np.generic)
        ]
        if not others:
            return None
        for n in others:
            backend = _registry.find(tree.leaves[n])
            if backend is not None and backend._tape_hooks().is_differentiated(tree.leaves[n]):
                problem = f"{backend.name} is differentiating it, and {self!r} would cut that. Detach it first."
                raise tree.locate(GradientError(problem), n, "(params, state, args, kwargs)")
        return tree.replace(others, convert_tree([tree.leaves[n] for n in others], caller.name))

    # On torch's side.

    def _contract_for(self, is_seeded: bool, widens: bool) -> Contract:
        def run(params: Arrays, frozen: Arrays, buffers: Arrays, seed: Any, args: Any, kwargs: Any, call: Any) -> Any:
            parameters, is_kept = params | frozen, not will_roll_back.get()
            if widens:  # torch wants its labels and counters as int64, which the caller cannot hold
                args, kwargs = _widened((args, kwargs))
                buffers = {k: x if is_inexact(x) else x.to(self._forms[k][2]) for k, x in buffers.items()}
            if self._is_spread:
                parameters, buffers = ({k: x.to(self._devices[k]) for k, x in d.items()} for d in (parameters, buffers))
            with contextlib.nullcontext() if seed is None else self._seeded(seed):
                return call.run(parameters, buffers, args, kwargs, is_kept)

        def declare(params: Arrays, frozen: Arrays, buffers: Arrays, seed: Any, args: Any, kwargs: Any, _: Any) -> Any:
            return self._result_shapes(*args, **kwargs), buffers  # type: ignore[misc]

        run.__qualname__ = self.__name__
        contract = _Contract(
            run,
            "torch",
            options=self._options,
            grad=True,
            follow="params",
            ignore=frozenset({"call"}),
            result_shapes=None if self._result_shapes is None else declare,
        )
        contract.is_seeded = is_seeded
        return contract

    @contextlib.contextmanager
    def _seeded(self, seed: Any) -> Iterator[None]:
        if getattr(seed, "ndim", 0):
            words = convert(seed, "numpy", sync="allow").astype(np.uint64).ravel()
            seed = np.random.SeedSequence(words.tolist()).generate_state(1, np.uint64)[0]
        number, autodiff = (seed if type(seed) is int else seed.item()) % 2**64, self._torch.autodiff()
        is_thrown_away = will_roll_back.get()
        with _seeding, replay_and_roll_back(autodiff, is_pure=True):
            will_roll_back.set(is_thrown_away)  # only the generators are rolled back here
            autodiff.seed(number)  # type: ignore[union-attr]
            random.seed(number)
            np.random.seed(number % 2**32)
            yield


def _widened(arguments: Any) -> Any:
    tree = FlatTree(arguments)
    narrow = [n for n in tree.array_positions() if hasattr(tree.leaves[n], "long") and dtype_of(tree.leaves[n]) == "i4"]
    return tree.replace(narrow, [tree.leaves[n].long() for n in narrow]) if narrow else arguments


def _unpickle(version: int, made_from: tuple[Any, ...], values: tuple[Arrays, Arrays]) -> ModuleFunction:
    """Pickles name this function, so it must stay."""
    if version > _PICKLE_VERSION:
        raise InvalidArgumentError(
            f"this function was pickled in format {version}, and this release knows up to {_PICKLE_VERSION}. "
            "Upgrade tensorbridge."
        )
    function = ModuleFunction(*made_from)
    function.params, function.state = convert_tree(values, function._caller.name)
    return function
