"""The decorator that lets a function written for one framework serve all of them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from ..._core import _options
from ..._core._errors import InvalidArgumentError, check_choice
from ..._runtime import _compilers
from ..._runtime._executor import ATOMS
from ...backends import _registry
from . import _arguments, _plain
from ._call import Call
from ._contract import Contract
from .crossing._operation import cross

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._typing import AnyArray, Arguments, Decorator, NotJax, NotNumpy, NotTorch


@overload
def accepts(backend: Literal["numpy"], /, **arguments: Unpack[Arguments]) -> Decorator[NotNumpy]: ...  # type: ignore[overload-overlap]
@overload
def accepts(backend: Literal["torch"], /, **arguments: Unpack[Arguments]) -> Decorator[NotTorch]: ...  # type: ignore[overload-overlap]
@overload
def accepts(backend: Literal["jax"], /, **arguments: Unpack[Arguments]) -> Decorator[NotJax]: ...  # type: ignore[overload-overlap]
@overload
def accepts(backend: str, /, **arguments: Unpack[Arguments]) -> Decorator[AnyArray]: ...
def accepts(
    backend: str,
    /,
    *,
    grad: bool = False,
    follow: str | None = None,
    inplace: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    result_shapes: Callable[..., Any] | None = None,
    arrays: str | Iterable[str] = (),
    mixed: Literal["raise", "follow"] = "raise",
    detach: bool = False,
    vjp: Callable[..., Any] | None = None,
    **options: Unpack[_options.OptionArguments],
) -> Any:
    """Let a function written for `backend` take any framework's arrays, and answer in that framework.

    Args:
        backend: The name of the function's framework.
        grad: Let gradients flow back through the caller's autodiff. Without it, an input that is being
            differentiated is an error.
        vjp: The function's derivative, for a framework that has no autodiff. `vjp(cotangent, result, *args)` gives a
            tuple with a gradient for each argument, or None for one that is never differentiated.
        detach: The gradient is meant to stop here, also for a caller of the function's own framework.
        arrays: Arguments that become arrays even when they come as lists, numbers or anything else that
            `convert` takes. None and text stay as they are.
        mixed: With `"follow"`, NumPy, tables and lists give way to the one framework among the other arguments.
        follow: The argument whose framework and device the results take, when arguments differ.
        inplace: Arguments that the function writes to. They are passed through `borrow`.
        ignore: Arguments to pass as they come.
        result_shapes: Under tracing, it is called with the function's arguments, each array replaced by an
            object with `shape` and `dtype`. It returns such objects, or (shape, dtype) pairs, arranged like
            the results. By default the function is run once on sample values to find them.
        **options: Those of `convert`, for the arguments. `literals` is only for those that `arrays` names.
    """
    if not isinstance(backend, str):
        raise InvalidArgumentError(f'accepts needs the name of a backend, as in @accepts("numpy"), not {backend!r}.')
    if not _registry.is_known(backend):
        _registry.get(backend)
    check_choice("grad", grad, (False, True))
    check_choice("detach", detach, (False, True))
    check_choice("mixed", mixed, ("raise", "follow"))
    _options.parse(options)
    if vjp is not None and not callable(vjp):
        raise InvalidArgumentError(f"vjp={vjp!r} is not a function. Pass rule(cotangent, result, *args).")
    if detach and (grad or vjp is not None):
        through = "grad=True" if grad else "vjp="
        raise InvalidArgumentError(f"{through} lets the gradient through, and detach=True stops it. Pass one of them.")
    if grad and vjp is None and not _has_autodiff(backend):
        raise InvalidArgumentError(
            f"grad=True needs a function written in one of: {', '.join(_registry.DIFFERENTIABLE)}. "
            f"{backend} cannot differentiate it: give its derivative with vjp= instead."
        )
    named, written, ignored = (frozenset([x] if isinstance(x, str) else x) for x in (arrays, inplace, ignore))
    if options.get("literals") and not named:
        raise InvalidArgumentError("literals= applies to the arguments that arrays= names. Name some, or leave it out.")

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        contract = Contract(
            function,
            backend,
            grad=grad,
            vjp=vjp,
            detach=detach,
            arrays=named,
            mixed=mixed,
            follow=follow,
            inplace=written,
            ignore=ignored,
            result_shapes=result_shapes,
            options=dict(options),
        )
        wrap = _wrap_coroutine if inspect.iscoroutinefunction(function) else _wrap_function
        return functools.wraps(function)(wrap(function, contract))

    return decorate


def _has_autodiff(backend: str) -> bool:
    """Decorating must not import a built-in framework."""
    if _registry.is_built_in(backend):
        return backend in _registry.DIFFERENTIABLE
    return _registry.get(backend).autodiff() is not None


def _needs_nothing(contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether every argument, or item of the plain containers that shapes and batches come in, is of a known type."""
    known = contract.untouched_types
    for value in (*args[contract.is_method :], *kwargs.values()) if kwargs or contract.is_method else args:
        kind = type(value)
        if kind not in known:
            items = value if kind is tuple or kind is list else value.values() if kind is dict else None
            if items is None or not known.issuperset(map(type, items)):
                return False
    return not (contract.arrays and contract.has_literals(args, kwargs))


def _is_traced_as_it_is(contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Under torch.compile, a first call on tensors must not break the graph to learn their type."""
    if (
        contract.backend != "torch"
        or contract.converts_native
        or contract.vjp is not None
        or (contract.arrays and contract.has_literals(args, kwargs))
    ):
        return False
    return _compilers.trace_tree((args[contract.is_method :], kwargs), "torch", {}, [])[0]


def _detach_in_graph(contract: Contract, key: int | str, value: Any) -> Any:
    """For what `_is_traced_as_it_is`: atoms, tensors and plain containers."""
    name, kind = contract.name_of(key), type(value)
    if kind in ATOMS or (key == 0 and contract.is_method) or name in contract.ignore or name in contract.inplace:
        return value
    if kind is dict:
        return {label: _detach_in_graph(contract, key, item) for label, item in value.items()}
    return (
        kind([_detach_in_graph(contract, key, x) for x in value]) if kind is list or kind is tuple else value.detach()
    )


def _wrap_function(function: Callable[..., Any], contract: Contract) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiler = _compilers.is_loaded()
        traced = compiler and _compilers.is_tracing() and _is_traced_as_it_is(contract, args, kwargs)
        if traced:
            if contract.detach:
                args = tuple([_detach_in_graph(contract, n, x) for n, x in enumerate(args)])
                kwargs = {name: _detach_in_graph(contract, name, x) for name, x in kwargs.items()}
        elif not _needs_nothing(contract, args, kwargs):
            if compiler:
                converted, result = _compilers.call_uncompiled(_call_converted, contract, args, kwargs)
            else:
                converted, result = _call_converted(contract, args, kwargs)
            if converted:
                return result
        # Called from here, so that the function's own compiler still sees into it.
        return function(*args, **kwargs)

    return wrapper


@_compilers.opaque
def _call_converted(contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
    arguments = _arguments.Arguments(contract, args, kwargs)
    if (result := _plain.call(arguments)) is not _plain.NOT_PLAIN:
        return True, result
    call = Call(arguments)
    if call.is_native:
        return False, None
    if call.is_traced():
        return True, cross(call)
    with contextlib.ExitStack() as loans:
        result = call.invoke(call.convert_inputs(loans))
    return True, call.convert_result(result)


def _wrap_coroutine(function: Callable[..., Any], contract: Contract) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = None if _needs_nothing(contract, args, kwargs) else Call(_arguments.Arguments(contract, args, kwargs))
        if call is None or call.is_native:
            return await function(*args, **kwargs)
        call.is_traced()  # raises for a coroutine, if it is
        with contextlib.ExitStack() as loans:
            result = await call.invoke(call.convert_inputs(loans))
        return call.convert_result(result)

    return wrapper
