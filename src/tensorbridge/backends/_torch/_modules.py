"""A module's tensors by name, and what `as_function` must ask of torch about the tensors that a run leaves behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._core._errors import InvalidArgumentError

_MARK = "tensorbridge"
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)


class Place(NamedTuple):
    """An attribute of a module that holds a parameter or a buffer."""

    owner: Any
    key: str
    name: str  # the first under which torch lists the tensor


class ModuleTensors:
    """The names and places of a module's parameters and buffers.

    Attributes:
        aliases: For each later name of a tied tensor, its first.
        slots: For each place, the id of the dict in which torch keeps it, and its key there.
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InvalidArgumentError(
                f"as_function needs a torch.nn.Module, not {type(module).__name__}. For a plain function, use "
                '@accepts("torch", grad=True).'
            )
        self._module = module
        self.places: list[Place] = []
        self.first_places: dict[str, Place] = {}
        self.aliases: dict[str, str] = {}
        names: dict[int, str] = {}
        self.parameters = self._find(module, "named_parameters", names)
        self.buffers = self._find(module, "named_buffers", names)
        self.slots = {(id(x), key) for owner, key, _ in self.places for x in (owner._parameters, owner._buffers)}

    def _find(self, module: Any, members: str, names: dict[int, str]) -> list[str]:
        found = []
        for prefix, owner in module.named_modules(remove_duplicate=False):
            for path, x in getattr(owner, members)(prefix, recurse=False, remove_duplicate=False):
                _check_usable(owner, path, x)
                if x.layout is not torch.strided:  # a sparse one stays a constant of the module
                    continue
                name = names.setdefault(id(x), path)
                self.places.append(Place(owner, path.rpartition(".")[2], name))
                if path == name:
                    self.first_places[name] = self.places[-1]
                    found.append(name)
                else:
                    self.aliases[path] = name
        return found

    def __getitem__(self, name: str) -> Any:
        place = self.first_places[name]
        return getattr(place.owner, place.key)

    def names_by_id(self) -> dict[int, str]:
        """The name of each tensor that is in one of the places now. A module that has outgrown them is refused."""
        modules, names, lost = list(self._module.modules()), dict[int, str](), []
        owners = set(map(id, modules))
        for owner, key, name in self.places:
            x = getattr(owner, key, None)
            if not isinstance(x, torch.Tensor):
                raise InvalidArgumentError(f"the module no longer has the tensor {name!r}. Call as_function again.")
            if names.setdefault(id(x), name) != name:
                raise InvalidArgumentError(f"{name!r} is now tied to {names[id(x)]!r}. Call as_function again.")
            if id(owner) not in owners or (key not in owner._parameters and key not in owner._buffers):
                lost.append(name)
        # A layer that is gone does no harm, unless other tensors have come in its place.
        if lost and any(id(x) not in names for x in (*self._module.parameters(), *self._module.buffers())):
            raise InvalidArgumentError(
                f"the module's {lost[0]!r} has been replaced, so the array that is passed for it would be ignored. "
                "Call as_function again."
            )
        return names

    def store(self, values: Mapping[str, Any]) -> None:
        self.names_by_id()
        with torch.no_grad():
            for name, value in values.items():
                self[name].copy_(value)


def _check_usable(owner: Any, name: str, x: Any) -> None:
    if torch.nn.parameter.is_lazy(x):
        problem = "has no shape yet. Run the module once first"
    elif x.is_meta:
        problem = "is on the meta device, and has no values. Load the module's weights first"
    elif isinstance(owner, torch.jit.ScriptModule):
        problem = "belongs to TorchScript, which cannot run on other tensors. Pass the module from before scripting"
    else:
        return
    raise InvalidArgumentError(f"cannot make a function of this module: {name!r} {problem}.")


def graph_of(outputs: Iterable[Any]) -> Iterator[Any]:
    """The nodes of autograd's graph that the tensors among `outputs` depend on."""
    seen, waiting = {None}, [y.grad_fn for y in outputs if isinstance(y, torch.Tensor)]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def is_reentrant_checkpoint(node: Any) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


def mark_as_carrying(tensors: Iterable[Any]) -> None:
    """Note that these depend on values that the caller's framework was differentiating."""
    for x in tensors:
        if x.grad_fn is not None:
            x.grad_fn.metadata[_MARK] = True


def is_carrying(node: Any) -> bool:
    return _MARK in node.metadata


def separate(tensors: Sequence[Any], lent: Iterable[Any]) -> None:
    """Give memory of their own to the tensors that are views of `lent` ones."""
    plain = list(filter(is_plain, tensors))
    addresses = {x.untyped_storage().data_ptr() for x in lent if has_values(x)} if plain else ()
    for x in plain:
        if x.untyped_storage().data_ptr() in addresses:
            x.data = x.data.clone()


def is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested


def has_values(x: Any) -> bool:
    """False for a tensor of one of torch.func's transforms, which means nothing outside it."""
    if not is_plain(x):
        return True
    try:
        x.data_ptr()
    except RuntimeError:
        return False
    return True


def is_in_backward_pass() -> bool:
    """Whether autograd is running on this thread, as it is when a checkpoint calls a module again."""
    return bool(_graph_task() != -1)
