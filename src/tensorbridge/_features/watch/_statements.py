"""The text by which a line is known, when it is only a part of a statement."""

from __future__ import annotations

import contextlib
import linecache
import tokenize

_MAX_CONTINUED_LINES = 6
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def long_statements(filename: str) -> dict[int, str]:
    """For each line of a statement that has several: the whole text, without comments. Of an ``if``, the header."""
    lines, found, first = list(linecache.getlines(filename)), {}, None
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the file has been edited since it ran
        for token in tokenize.generate_tokens(iter(lines[:]).__next__):
            row, column = token.start
            if token.type == tokenize.COMMENT:
                lines[row - 1] = lines[row - 1][:column]
            elif token.type == tokenize.NEWLINE:
                if first is not None and first < row:
                    text = " ".join(filter(None, map(str.strip, lines[first - 1 : row])))
                    found.update(dict.fromkeys(range(first, row + 1), text))
                first = None
            elif first is None and token.type not in _LAYOUT:
                first = row
    return found


def continued_line(filename: str, lineno: int) -> str:
    """A line's text, with the next few while it leaves a bracket open. Alone, ``if (`` would identify nothing."""
    text = ""
    for n in range(lineno, lineno + _MAX_CONTINUED_LINES):
        text = f"{text} {linecache.getline(filename, n).strip()}".strip()
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text
