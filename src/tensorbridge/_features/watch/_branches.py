"""Finding the test for a GPU that decides how a line runs. Under prediction, such a test says that there is none."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator

_NAMES_A_GPU = re.compile(r"cuda|gpu|device[._]type", re.IGNORECASE)


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # a notebook's magic, or a file that has changed since it ran
        return ast.Module([], [])


def _covers(node: ast.AST, lineno: int) -> bool:
    return getattr(node, "lineno", 0) <= lineno <= getattr(node, "end_lineno", lineno)


def _conditions(node: ast.AST, lineno: int) -> Iterator[ast.expr]:
    """The expressions that decide whether the line is reached, or whether its move blocks."""
    if isinstance(node, ast.IfExp) or (isinstance(node, ast.If) and not _covers(node.test, lineno)):
        yield node.test
    if isinstance(node, ast.Call):
        yield from (each.value for each in node.keywords if each.arg == "non_blocking")
    for child in ast.iter_child_nodes(node):
        if _covers(child, lineno):
            yield from _conditions(child, lineno)
        elif isinstance(child, ast.If) and child.lineno < lineno and isinstance(child.body[-1], ast.Return):
            yield child.test


def gpu_test(filename: str, lineno: int) -> str:
    """The innermost such test, as text. It is empty if there is none."""
    tests = map(ast.unparse, _conditions(_parse("".join(linecache.getlines(filename))), lineno))
    return next(filter(_NAMES_A_GPU.search, reversed(list(tests))), "")
