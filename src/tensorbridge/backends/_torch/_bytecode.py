"""The names and strings in a running call and in each of its arguments, from bytecode, since there may be no source."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

Words = frozenset[str]  # the names and strings in a piece of code
_NO_WORDS: Words = frozenset()
_DEVICE_KEYWORDS = ("device", "map_location")
_ENDS_OF_BRANCHES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST")


class Arguments(NamedTuple):
    positional: Sequence[Words] = ()
    device: Words | None = None  # the keyword argument, if there is one

    def place(self, position: int = 0) -> Words:
        """What may name the device, in a call that also takes it from `position` on."""
        return _NO_WORDS.union(*self.positional[position:]) if self.device is None else self.device


def _steps(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions from the start of the line to the one at `offset`, with constants resolved."""
    lines = {n: line for start, end, line in code.co_lines() for n in range(start, min(end, offset + 2), 2)}
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if step.offset > offset:
            break
        if (lines[step.offset] or sys.maxsize) < (lines[offset] or 0):
            steps.clear()
        elif step.opname != "EXTENDED_ARG":
            steps.append(step._replace(argval=code.co_consts[step.arg or 0]) if step.opname == "KW_NAMES" else step)
    return steps


def _words_in(value: Any) -> Words:
    return frozenset(word for word in (value if isinstance(value, tuple) else [value]) if isinstance(word, str))


@functools.lru_cache(maxsize=4096)
def words_of_call(code: CodeType, offset: int, callees: tuple[str, ...]) -> Words:
    """The words of the call at `offset`, back to the name of its callee or the start of its line."""
    words = _NO_WORDS
    for step in reversed(_steps(code, offset)):
        words |= _words_in(step.argval)
        if not words.isdisjoint(callees):
            break
    return words


@dataclasses.dataclass
class _Jump:
    target: int
    stack: list[Words]
    skipped: Words = _NO_WORDS  # of the value that the code in between computes


def _stack_after(steps: Sequence[dis.Instruction], end: int) -> list[Words]:
    """For each value on the interpreter's stack at the offset `end`, the words that it was computed from.

    A conditional expression has the words of its condition and of both branches, which may each have their own copy
    of the call.
    """
    stack, condition = [_NO_WORDS], _NO_WORDS
    jumps: list[_Jump] = []
    for step in steps:
        arriving = [jump for jump in jumps if jump.target <= step.offset]
        jumps = [jump for jump in jumps if jump.target > step.offset]
        if not stack:
            condition = _NO_WORDS.union(*(jump.skipped for jump in arriving))
        stack = _joined([stack, *(jump.stack for jump in arriving)])
        pops = "POP" in step.opname
        if step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval > step.offset:
            effect = dis.stack_effect(step.opcode, step.arg, jump=True)
            jumps.append(_Jump(step.argval, _stepped(stack, _NO_WORDS, effect, pops)))
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname in _ENDS_OF_BRANCHES:
            stack = []
        elif pops:
            condition, stack = condition.union(*stack[-1:]), _stepped(stack, _NO_WORDS, effect, True)
        elif effect == 2 and isinstance(step.argval, tuple):  # two variables at once
            stack, condition = [*stack, condition | {step.argval[0]}, _words_in(step.argval[1])], _NO_WORDS
        elif effect or step.opname.startswith("LOAD"):
            stack, condition = _stepped(stack, condition | _words_in(step.argval), effect, False), _NO_WORDS
        for jump in jumps:
            if len(stack) > len(jump.stack):
                jump.skipped = stack[len(jump.stack)]
    return _joined([stack, *(jump.stack for jump in jumps if jump.target <= end)])


def _stepped(stack: list[Words], words: Words, effect: int, discards: bool) -> list[Words]:
    if effect > 0:
        return [*stack, *[words] * effect]
    if discards:
        return stack[: len(stack) + effect]
    return [*stack[: effect - 1], words.union(*stack[effect - 1 :])]


def _joined(stacks: list[list[Words]]) -> list[Words]:
    """The stack where branches meet."""
    from_top = itertools.zip_longest(*map(reversed, stacks), fillvalue=_NO_WORDS)
    return [_NO_WORDS.union(*values) for values in from_top][::-1]


@functools.lru_cache(maxsize=4096)
def arguments_of_call(code: CodeType, offset: int) -> Arguments:
    """The arguments of the call at `offset`, or none if another instruction is there."""
    *steps, call = _steps(code, offset)
    if steps and steps[-1].opname == "PRECALL":
        call = steps.pop()
    if call.opname == "CALL_FUNCTION_EX":  # a tuple, and perhaps a dict, whose items cannot be told apart
        packed = _stack_after(steps, offset)[-1 if call.arg == 0 else -2 :]
        return Arguments(packed, None if packed[-1].isdisjoint(_DEVICE_KEYWORDS) else packed[-1])
    if not call.opname.startswith(("CALL", "PRECALL")) or not call.arg or not steps:
        return Arguments()
    keywords = steps.pop().argval if call.opname.endswith("_KW") or steps[-1].opname == "KW_NAMES" else ()
    values = _stack_after(steps, offset)[-call.arg :]
    named = dict(zip(reversed(keywords), reversed(values), strict=False))
    device = next((named[keyword] for keyword in _DEVICE_KEYWORDS if keyword in named), None)
    return Arguments(values[: len(values) - len(keywords)], device)
