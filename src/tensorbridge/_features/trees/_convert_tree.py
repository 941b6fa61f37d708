"""Converting every array in a tree, with one wait and one warning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from ..._core._options import OptionArguments
from ..._runtime import _compilers, _events, _executor
from ..._runtime._cache import request_for
from ._examples import convert_like, is_tree_of_examples
from ._tree import FlatTree
from ._unopened import warn_of_unopened

if TYPE_CHECKING:
    from collections.abc import Mapping

    import jax
    import numpy.typing as npt
    import tensorflow as tf
    import torch
    from typing_extensions import Unpack

    from ._typing import AnyArray

_Key = TypeVar("_Key")
_Leaf = TypeVar("_Leaf", bound="AnyArray")
_Example = TypeVar("_Example", bound="AnyArray")


@overload
def convert_tree(tree: AnyArray, to: Literal["numpy"], /, **options: Unpack[OptionArguments]) -> npt.NDArray[Any]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: Literal["numpy"], /, **options: Unpack[OptionArguments]
) -> dict[_Key, npt.NDArray[Any]]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: list[_Leaf], to: Literal["numpy"], /, **options: Unpack[OptionArguments]
) -> list[npt.NDArray[Any]]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(tree: AnyArray, to: Literal["torch"], /, **options: Unpack[OptionArguments]) -> torch.Tensor: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: Literal["torch"], /, **options: Unpack[OptionArguments]
) -> dict[_Key, torch.Tensor]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: list[_Leaf], to: Literal["torch"], /, **options: Unpack[OptionArguments]
) -> list[torch.Tensor]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(tree: AnyArray, to: Literal["jax"], /, **options: Unpack[OptionArguments]) -> jax.Array: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: Literal["jax"], /, **options: Unpack[OptionArguments]
) -> dict[_Key, jax.Array]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(tree: list[_Leaf], to: Literal["jax"], /, **options: Unpack[OptionArguments]) -> list[jax.Array]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(tree: AnyArray, to: Literal["tensorflow"], /, **options: Unpack[OptionArguments]) -> tf.Tensor: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: Literal["tensorflow"], /, **options: Unpack[OptionArguments]
) -> dict[_Key, tf.Tensor]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: list[_Leaf], to: Literal["tensorflow"], /, **options: Unpack[OptionArguments]
) -> list[tf.Tensor]: ...  # type: ignore[overload-overlap]
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: _Example, /, **options: Unpack[OptionArguments]
) -> dict[_Key, _Example]: ...
@overload
def convert_tree(
    tree: dict[_Key, _Leaf], to: Mapping[_Key, _Example], /, **options: Unpack[OptionArguments]
) -> dict[_Key, _Example]: ...
@overload
def convert_tree(tree: Any, to: Any, /, **options: Unpack[OptionArguments]) -> Any: ...
def convert_tree(tree: Any, to: Any, /, **options: Any) -> Any:
    """Return `tree` with each array converted as by `convert`, and everything else kept.

    A tree is any nesting of dicts, lists, tuples, dataclasses, and nodes registered with optree, JAX or torch.
    `to` and the options are those of `convert`. `to` may also be a tree of examples with the same keys and shapes:
    each array then goes to the framework and device of its own example.

    Containers keep their types and their order. An array that appears twice, or two tensors over the
    same elements, become one object. An error names the path of the leaf.
    """
    if _compilers.is_tracing():
        traced, result = _compilers.trace_tree(tree, to, dict(options), [])
        if traced:
            return result
    return _compilers.call_uncompiled(_convert_tree, tree, to, options)


def _convert_tree(tree: Any, to: Any, given: dict[str, Any]) -> Any:
    if is_tree_of_examples(to):
        return convert_like(tree, to, given)
    request = request_for(to, given).variant(in_tree=True)
    flat = FlatTree(tree, request.backend.name)
    warn_of_unopened(flat, request, "convert_tree")
    results = _executor.start(flat.leaves, request, flat.locate, "convert_tree").finish()
    if _events.observers:
        results = request.backend._watch_hooks().placer("convert_tree", to, given)(flat.leaves, results)
    return flat.rebuild(results)
