"""Questions about a running frame that only its instructions answer."""

from __future__ import annotations

import dis
import functools
from types import CodeType

_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_SLICE", "STORE_SLICE")


@functools.lru_cache(maxsize=4096)
def is_subscript(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is ``x[i]``. From Python 3.14, reading one is a binary operator."""
    step = next((step for step in dis.get_instructions(code) if step.offset == offset), None)
    return step is not None and (step.opname in _SUBSCRIPTS or (step.opname, step.argrepr) == ("BINARY_OP", "[]"))


@functools.lru_cache(maxsize=4096)
def follows_at_once(code: CodeType, first: int, second: int) -> bool:
    """Whether the call at offset `second` is reached only from the one at `first`, with no other call in between."""
    steps = list(dis.get_instructions(code))
    between = [step for step in steps if first < step.offset <= second]
    if not between or any(step.opname.startswith(("CALL", "YIELD", "FOR_ITER")) for step in between[:-1]):
        return False
    return not any(step.opcode in _JUMPS and first < step.argval <= second and step not in between for step in steps)
