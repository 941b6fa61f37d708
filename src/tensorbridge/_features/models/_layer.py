"""The module that `as_module` returns. Pickles name this file and its classes, so they must stay."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._core._errors import BridgeError, InvalidArgumentError, UnsupportedArrayError
from ..._core._imports import load
from ..._runtime import _compilers
from ..._runtime._api import convert
from ..._runtime._executor import ATOMS
from ..._runtime._sites import warn_once
from ..._sources import _wrappers, is_array
from ...backends import _registry
from ...backends._torch import _modules, _transformed
from ..accepts._accepts import accepts
from ..trees._containers import open_container
from ..trees._convert_tree import convert_tree
from ..trees._tree import FlatTree
from . import _layer_state

_PICKLE_VERSION = 2  # in 1, a slot never stood for a key or a number
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_KEY = re.compile(r"""[^\[\]'".]+""")


class _Slot:
    """Stands in a tree for the tensor at `path` in the module."""

    path: tuple[str, ...] = ()
    is_number = False  # the function gets a Python number
    is_uint32 = False  # the tensor is int64, as torch can neither unpickle nor broadcast uint32
    key_kind: Any = None  # the function gets a JAX key of this implementation, and the tensor has its bits

    def copy_of(self, tensor: Any) -> Any:
        if self.is_number:
            if _transformed.is_mapped(tensor):
                raise UnsupportedArrayError(
                    f"the state {'.'.join(self.path)!r} is a number, which vmap cannot map. Start it as an array."
                )
            return tensor.item()
        return tensor.to(torch.uint32) if self.is_uint32 else tensor.detach().clone()

    def value_of(self, x: Any) -> Any:
        return x if self.key_kind is None else load("jax").random.wrap_key_data(x, impl=self.key_kind)


def _is_key(x: Any) -> bool:
    if getattr(_registry.find(x), "name", None) != "jax":
        return False
    jax = load("jax")
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A container that is in two places becomes two, which `FlatTree` would not allow."""
    opened = None if type(tree) in ATOMS or is_array(tree) else open_container(tree)
    return function(tree) if opened is None else opened[2]([_map_leaves(function, child) for child in opened[1]])


class Layer(torch.nn.Module):
    """What `as_module` returns."""

    _version = 2  # of its state_dict. In 1, the keys and numbers of the state were not in it.

    def __init__(self, function: Callable[..., Any], params: Any, state: Any, backend: str) -> None:
        super().__init__()
        self._function: Any = None  # no leaf may take this name
        self._function = _Function(function, backend, self._adopt_params(params), self._adopt_state(state))
        if backend == "tensorflow":
            self._function.originals = [_wrappers.framework_array(x) for x in FlatTree(params).leaves]

    def _adopt_params(self, params: Any) -> Any:
        """Copy the arrays into this module, and give the tree with a slot in the place of each."""
        tree = FlatTree(params)
        slots: dict[int, _Slot] = {}  # by the array's id, so that one array in two places is tied
        tensors = {}
        for n in tree.array_positions():
            x = tree.leaves[n]
            if id(x) in slots:
                continue
            try:
                tensor = convert(x, "torch", copy=True, unsupported="keep", sync="allow")
            except BridgeError as error:
                raise tree.locate(error, n, "params") from error
            if isinstance(tensor, torch.Tensor):  # a random key stays as it is
                if tensor.is_floating_point() or tensor.is_complex():
                    tensor = torch.nn.Parameter(tensor.detach(), bool(getattr(x, "trainable", True)))
                slots[id(x)] = _Slot()
                tensors[slots[id(x)]] = tensor
        return self._register_all(tree.rebuild([slots.get(id(x), x) for x in tree.leaves]), tensors, "params")

    def _adopt_state(self, state: Any) -> Any:
        """Likewise, but keys and numbers get slots too, and nothing is tied: each place may get its own new value."""
        tree, tensors = FlatTree(state), {}

        def adopt(x: Any) -> Any:
            slot, tensor = _Slot(), x
            if type(x) in _NUMBERS:
                slot.is_number, tensor = True, torch.tensor(x, dtype=_NUMBERS[type(x)])
            elif is_array(x):
                if _is_key(x):
                    slot.key_kind, tensor = load("jax").random.key_impl(x), load("jax").random.key_data(x)
                try:
                    tensor = convert(tensor, "torch", copy=True, unsupported="keep", sync="allow")
                except BridgeError as error:
                    raise tree.locate(error, list(map(id, tree.leaves)).index(id(x)), "state") from error
            if not isinstance(tensor, torch.Tensor):
                return x
            slot.is_uint32 = tensor.dtype == torch.uint32
            tensors[slot] = tensor.long() if slot.is_uint32 else tensor
            return slot

        return self._register_all(_map_leaves(adopt, state), tensors, "state")

    def _register_all(self, skeleton: Any, tensors: dict[_Slot, Any], part: str) -> Any:
        for path, slot in FlatTree(skeleton).leaves_by_path().items():
            if isinstance(slot, _Slot):
                keys = _KEY.findall(path)
                registered = self._register(
                    [part, *keys] if not keys or type(skeleton) in (list, tuple) else keys, tensors[slot]
                )
                slot.path = slot.path or registered
        return skeleton

    def _register(self, keys: list[str], tensor: Any) -> tuple[str, ...]:
        """A key that is taken, such as "training" or "float", gets an underscore."""
        owner, path = self, []
        for key in keys[:-1]:
            while hasattr(owner, key) and type(getattr(owner, key)) is not torch.nn.Module:
                key += "_"
            if not hasattr(owner, key):
                owner.add_module(key, torch.nn.Module())
            owner = getattr(owner, key)
            path.append(key)
        key = keys[-1]
        while hasattr(owner, key):
            key += "_"
        (owner.register_parameter if isinstance(tensor, torch.nn.Parameter) else owner.register_buffer)(key, tensor)
        return (*path, key)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _compilers.call_uncompiled(self._function, self, args, kwargs)

    def unwrap(self) -> tuple[Any, Any]:
        """Return copies of the current `(params, state)`, as the trees that were given, in the function's framework.

        The state is None if there is none.
        """
        return self._function.unwrap(self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *more: Any, **named: Any) -> None:
        for name, x in self._function.keys_and_numbers(self).items():
            if (metadata.get("version") or 1) < 2:
                state_dict.setdefault(prefix + name, x)
            if isinstance(saved := state_dict.get(prefix + name), torch.Tensor):
                _layer_state.make_room(x, saved)
        super()._load_from_state_dict(state_dict, prefix, metadata, *more, **named)

    def extra_repr(self) -> str:
        return repr(self._function)


class _Skeleton:
    """A tree with slots. Its tensors cross as a flat dict, by their names in the module."""

    def __init__(self, tree: Any) -> None:
        self.tree, self._flat = tree, FlatTree(tree)
        self._positions = [n for n, leaf in enumerate(self._flat.leaves) if isinstance(leaf, _Slot)]
        self._slots = [self._flat.leaves[n] for n in self._positions]
        self._names = [".".join(slot.path) for slot in self._slots]
        self.slots = dict(zip(self._names, self._slots, strict=True))
        self.leaves_by_path = self._flat.leaves_by_path()

    def tensors_of(self, layer: Layer) -> dict[str, Any]:
        return {name: functools.reduce(getattr, slot.path, layer) for name, slot in self.slots.items()}

    def copies_of(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {name: self.slots[name].copy_of(x) for name, x in tensors.items()}

    def filled(self, arrays: dict[str, Any]) -> Any:
        values = [slot.value_of(arrays[name]) for name, slot in zip(self._names, self._slots, strict=True)]
        return self._flat.replace(self._positions, values)


class _Function:
    """All of a layer but its tensors. Copies of the layer share it."""

    def __init__(self, function: Callable[..., Any], backend: str, params: Any, state: Any) -> None:
        self._function, self._backend = function, backend
        self._params, self._state = _Skeleton(params), None if state is None else _Skeleton(state)
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._mode_argument = _mode_argument(function, 1 if state is None else 2)
        self.originals: list[Any] = []  # what TensorFlow's parameters were copied from, until the first call
        # Each layer's integers, as they were before its latest call.
        self._earlier: weakref.WeakKeyDictionary[Layer, dict[str, Any]] = weakref.WeakKeyDictionary()

        def run(params: dict[str, Any], state: dict[str, Any], args: Any, kwargs: Any) -> Any:
            call = self._call_and_watch if self.originals else function
            if self._state is None:
                return call(self._params.filled(params), *args, **kwargs), {}
            found = call(self._params.filled(params), self._state.filled(state), *args, **kwargs)
            if not isinstance(found, tuple) or len(found) != 2:
                raise InvalidArgumentError(f"{self._name} was given state=, so it must return (result, state).")
            return found[0], self._flat_state(found[1], state)

        run.__qualname__ = self._name
        run._only_calls = function  # type: ignore[attr-defined]  # so a jitted one keeps its compiled pullback
        self._run = accepts(backend, grad=True, follow="params", mixed="follow")(run)

    def __repr__(self) -> str:
        return f"{self._name}, in {self._backend}"

    def _call_and_watch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Warn if the function reads the variables themselves, whose copies would then never be trained."""
        originals, self.originals = self.originals, []
        if (watcher := load("...backends._tensorflow._autodiff", __package__).variable_watcher()) is None:
            return self._function(*args, **kwargs)
        with watcher:
            found = self._function(*args, **kwargs)
        if not set(map(id, originals)).isdisjoint(map(id, watcher.watched_variables())):
            warn_once(
                f"{self._name} reads variables that as_module has copied, so the copies get no gradient from that. "
                "Compute with its first argument instead, as with Keras's model.stateless_call(params, state, x).",
                UserWarning,
            )
        return found

    def _flat_state(self, returned: Any, given: dict[str, Any]) -> dict[str, Any]:
        assert self._state is not None
        leaves, found = FlatTree(returned).leaves_by_path(), {}
        for path, slot in self._state.leaves_by_path.items():
            x = leaves.pop(path, None)
            if not isinstance(slot, _Slot):
                if type(slot) in (str, bytes, type(None)) and (type(x) is not type(slot) or x != slot):
                    raise InvalidArgumentError(
                        f"{self._name} changed state{path}, which began as {slot!r} and so cannot be a buffer. Start "
                        "it as an array."
                    )
                continue
            name = ".".join(slot.path)
            found[name], shape = load("jax").random.key_data(x) if _is_key(x) else x, getattr(given[name], "shape", ())
            if (() if type(x) in _NUMBERS else getattr(found[name], "shape", None)) != tuple(shape):
                raise InvalidArgumentError(
                    f"{self._name} returned no array of shape {tuple(shape)} for state{path}. Return all of the state, "
                    "in the shapes that it began with."
                )
        if extra := [path for path, x in leaves.items() if is_array(x)]:
            warnings.warn(
                f"{self._name} returned state{extra[0]}, which was not in state=, so it is not kept. Give it a first "
                "value there, or leave it out.",
                stacklevel=2,
            )
        return found

    def unwrap(self, layer: Layer) -> tuple[Any, Any]:
        def current(skeleton: _Skeleton) -> Any:
            copies = skeleton.copies_of(skeleton.tensors_of(layer))
            return skeleton.filled(convert_tree(copies, self._backend, donate=True, sync="allow"))

        return current(self._params), None if self._state is None else current(self._state)

    def keys_and_numbers(self, layer: Layer) -> dict[str, Any]:
        if self._state is None:
            return {}
        slots, buffers = self._state.slots, self._state.tensors_of(layer)
        return {name: x for name, x in buffers.items() if slots[name].is_number or slots[name].key_kind is not None}

    def __call__(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._mode_argument is not None:
            name, position = self._mode_argument
            if position is None or position >= len(args):
                kwargs = {name: layer.training, **kwargs}
        params = self._params.tensors_of(layer)
        if self._state is None:
            return self._run(params, {}, args, kwargs)[0]
        buffers = self._state.tensors_of(layer)

        def run(tensors: dict[str, Any]) -> Any:
            assert self._state is not None
            return self._run(
                params, self._state.copies_of(tensors), args, kwargs
            )  # a derivative needs them as they were

        result, state = run(buffers)
        state = {name: _as_tensor(x) for name, x in state.items()}
        if _modules.is_in_backward_pass():
            earlier = self._earlier.get(layer, {})
            _layer_state.refuse_other_draws(self._name, buffers, earlier, state, result, lambda x: run(x)[0])
        elif not _transformed.is_transforming():
            self._earlier[layer] = {name: x.clone() for name, x in _layer_state.integers_of(buffers).items()}
        _layer_state.store(self._name, buffers, state)
        return result

    def __deepcopy__(self, memo: Any) -> _Function:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._function, self._backend, self._params.tree, None if self._state is None else self._state.tree
        try:
            return _unpickle, (_PICKLE_VERSION, pickle.dumps(parts))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            with contextlib.suppress(ImportError):
                return _unpickle, (_PICKLE_VERSION, load("cloudpickle").dumps(parts))
            raise InvalidArgumentError(
                f"cannot pickle {self._name} ({error}). Define it at the top of a file, install cloudpickle, or save "
                "the state_dict instead."
            ) from error


def _as_tensor(x: Any) -> Any:
    return torch.tensor(x, dtype=_NUMBERS[type(x)]) if type(x) in _NUMBERS else convert(x, "torch").detach()


def _unpickle(version: int, parts: bytes) -> _Function:
    if version > _PICKLE_VERSION:
        raise InvalidArgumentError(
            f"this module was pickled in format {version}, and this release knows up to {_PICKLE_VERSION}. "
            "Upgrade tensorbridge."
        )
    return _Function(*pickle.loads(parts))


def _mode_argument(function: Callable[..., Any], leading: int) -> tuple[str, int | None] | None:
    """Its name, and its position among a call's own arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some functions written in C have none
        return None
    bound = getattr(function, "keywords", ())  # a partial has decided already
    for n, p in enumerate(parameters):
        if p.name in ("training", "train") and p.name not in bound and p.kind is not p.POSITIONAL_ONLY:
            return p.name, None if p.kind is p.KEYWORD_ONLY else n - leading
    return None
