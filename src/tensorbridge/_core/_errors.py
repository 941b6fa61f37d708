"""Errors and warnings. Each error also derives from the builtin that callers already catch."""

from typing import TypeVar


class BridgeError(Exception):
    """Base class of every error that tensorbridge raises."""

    # Inside tf.function, AutoGraph keeps an error's class only if it has exactly this initialiser.
    __init__ = Exception.__init__


class CopyRequiredError(BridgeError, ValueError, BufferError):
    """``copy=False`` was given, and the memory cannot be shared."""


class UnsupportedArrayError(BridgeError, TypeError):
    """The object has no dense numeric memory, or cannot be used in the way asked.

    Examples are a masked value or a null, a tree that contains itself, and `borrow` of what must not be written.
    """


class UnsupportedDtypeError(BridgeError, TypeError):
    """The dtype is unknown, or the target cannot hold it."""


class LossyConversionError(BridgeError, ValueError):
    """A value would not survive the conversion, such as an integer that does not fit the target's dtype."""


class DeviceError(BridgeError, ValueError):
    """The device is unknown, absent, or out of the target's reach.

    It is also raised for an error from CUDA, and for a transfer while a CUDA graph is being captured.
    """


class BackendUnavailableError(BridgeError, ImportError):
    """A framework, plug-in or optional dependency cannot be imported."""

    __init__ = ImportError.__init__


class HostSyncError(BridgeError, RuntimeError):
    """A call would make the host wait, under ``sync="raise"``."""


class UnfinishedError(HostSyncError):
    """The default `Backend.transform` was given unfinished work. The executor applies the policy, and waits."""


class InvalidArgumentError(BridgeError, ValueError, TypeError):
    """An unknown target or option, arguments that do not go together, or a file that cannot be read or written."""


class GradientError(BridgeError, RuntimeError):
    """A gradient would be cut, or the derivative asked for is not supported."""


class HostSyncWarning(UserWarning):
    """A call made the host wait for unfinished work or for a device."""


class LossyConversionWarning(UserWarning):
    """Values were rounded without that being asked for, or a unit was dropped."""


_Error = TypeVar("_Error", bound=BridgeError)


def unholdable(error: _Error) -> _Error:
    """Mark a refusal of what the target has no type for, which unsupported="keep" hands back instead."""
    error._is_unholdable = True  # type: ignore[attr-defined]
    return error


def is_unholdable(error: BaseException) -> bool:
    return hasattr(error, "_is_unholdable")


def check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Refuse a value that is not one of `allowed`. Types must match too, so 1 is not True."""
    if not ((value is None or isinstance(value, (str, bool))) and value in allowed):
        choices = ", ".join(map(repr, allowed))
        raise InvalidArgumentError(f"{name}={value!r} is not allowed. Pass one of: {choices}.")
