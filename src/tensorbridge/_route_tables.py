"""Where cached routes are kept. It is apart from _routes so that importing tensorbridge need not load the planner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .backends import _registry

_CHOICES = (None, True, False)
_ORDERS = ("K", "C", "F")

Slots = tuple[dict[Any, Any], ...]


def slot_of(copy: Any, writable: Any, donate: object, order: Any) -> int:
    return _CHOICES.index(copy) + 3 * _CHOICES.index(writable) + 9 * bool(donate) + 18 * _ORDERS.index(order)


def new_slots() -> Slots:
    return tuple({} for _ in range(slot_of(False, False, True, "F") + 1))


tables: dict[Any, Slots] = {name: new_slots() for name in _registry.BUILT_IN}
# Without the accelerator: NumPy takes any layout, so with plain options a view needs only the source's type.
numpy_views: dict[type, Callable[[Any], Any]] = {}


def forget() -> None:
    numpy_views.clear()
    for key, slots in list(tables.items()):
        for entries in slots:
            entries.clear()
        if key not in _registry.BUILT_IN:
            tables.pop(key, None)


_registry.on_register.append(forget)
