"""A report for the terminal, a notebook or a trace viewer."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..._core._text import format_bytes, format_seconds, printable
from ..._runtime._events import Event
from ._records import Site, short_path

_SITES_SHOWN = 20


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _calls(sites: Sequence[Site]) -> str:
    return f"{_count(sum(site.count for site in sites), 'call')} at {_count(len(sites), 'site')}"


def _total(sites: Sequence[Site], wall: float) -> str:
    seconds = sum(site.seconds for site in sites)
    return format_seconds(seconds) + (" (added over threads that waited at the same time)" if seconds > wall else "")


def _aside(sites: Sequence[Site], wall: float) -> str:
    timed = f"{_total(sites, wall)} in " if any(site.seconds for site in sites) else ""
    return f"On threads that did not hold up the program, so not counted above: {timed}{_calls(sites)}."


def headline(sites: Sequence[Site], wall: float, recoverable: float) -> str:
    if not sites:
        return f"No syncs, transfers or copies in {format_seconds(wall)}."
    predicted = [site for site in sites if site.kind == "predicted" and not site.background]
    measured = [site for site in sites if site.kind != "predicted" and not site.background]
    sentences = [f"On a GPU, the host would wait in {_calls(predicted)}."] if predicted else []
    if measured:
        sentences += [
            f"{_total(measured, wall)} of {format_seconds(wall)} went to {_calls(measured)};",
            f"{_count(sum(site.implicit for site in measured), 'implicit sync')}.",
            f"At most {format_seconds(min(recoverable, wall))} could be won back.",
        ]
    return " ".join(sentences) or f"Nothing held up the program in {format_seconds(wall)}."


def _what(site: Site) -> str:
    kind = "predicted wait" if site.kind == "predicted" else site.kind
    return f"{kind} in {site.op} ({site.backend}){f' via {site.via}' if site.via else ''}"


def library_line(site: Site) -> str:
    """Empty if the site has none."""
    where = f"in {short_path(site.library_filename)}:{site.library_lineno}  {site.library_source}"
    return where.rstrip() if site.library_filename else ""


def _cost(site: Site) -> str:
    calls = f"{_count(site.count, 'call')}, {format_bytes(site.nbytes)}"
    if site.kind == "predicted":
        return calls
    if site.background:
        return f"{format_seconds(site.seconds)}, {calls}"
    return f"{format_seconds(site.recoverable)} recoverable of {format_seconds(site.seconds)}, {calls}"


def _entries(sites: Sequence[Site]) -> Iterator[str]:
    for rank, site in enumerate(sites[:_SITES_SHOWN], 1):
        bullet = "-" if site.background else f"{rank}."
        yield from ("", f"{bullet} {site.filename}:{site.lineno}  {_what(site)}: {_cost(site)}")
        yield from (f"     {text}" for text in (site.source, library_line(site)) if text)
        yield from [] if site.background else [f"   fix: {site.fix}"]
    if len(sites) > _SITES_SHOWN:
        yield from ("", f"{_count(len(sites) - _SITES_SHOWN, 'cheaper site')} left out; the JSON has them all.")


def _apart(sites: Sequence[Site]) -> tuple[list[Site], list[Site]]:
    return [site for site in sites if not site.background], [site for site in sites if site.background]


def as_text(paragraphs: Sequence[str], sites: Sequence[Site], wall: float) -> str:
    ahead, behind = _apart(sites)
    lines = [*paragraphs, *_entries(ahead)]
    if behind:
        lines += ["", _aside(behind, wall), *_entries(behind)]
    return "\n".join(map(printable, lines))


def _element(tag: str, text: str, style: str = "") -> str:
    return f'<{tag} style="text-align:left;{style}">{html.escape(printable(text))}</{tag}>'


def _row(site: Site) -> str:
    times = ("", "") if site.kind == "predicted" else map(format_seconds, (site.recoverable, site.seconds))
    figures = [
        _element("td", text, "white-space:nowrap") for text in (*times, f"{site.count:,}", format_bytes(site.nbytes))
    ]
    place = _element("div", f"{site.filename}:{site.lineno}", "overflow-wrap:anywhere")
    lines = filter(None, (site.source, library_line(site)))
    where = place + "".join(_element("div", text, "font-family:monospace") for text in lines)
    cells = [*figures, _element("td", _what(site)), f"<td>{where}</td>", _element("td", site.fix)]
    return f"<tr>{''.join(cells)}</tr>"


def _table(sites: Sequence[Site]) -> str:
    header = "".join(
        _element("th", title) for title in ("Recoverable", "Time", "Calls", "Bytes", "What", "Where", "Fix")
    )
    return f"<table><tr>{header}</tr>{''.join(map(_row, sites))}</table>" if sites else ""


def as_html(paragraphs: Sequence[str], sites: Sequence[Site], wall: float) -> str:
    ahead, behind = _apart(sites)
    parts = [*(_element("p", text) for text in paragraphs), _table(ahead)]
    if behind:
        parts += [_element("p", _aside(behind, wall)), _table(behind)]
    # The classes keep a notebook from reading dollar signs in users' code as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _slice(event: Event, thread: int) -> dict[str, Any]:
    stack = "\n".join(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in event.stack)
    details = {"backend": event.backend, "nbytes": event.nbytes, "implicit": event.implicit}
    return {
        "name": f"{event.op} at {event.filename}:{event.lineno}",
        "cat": event.kind,
        **({"ph": "i", "s": "t"} if event.kind == "predicted" else {"ph": "X", "dur": event.seconds * 1e6}),
        "ts": event.start * 1e6,
        "pid": 1,
        "tid": thread,
        "args": {**details, "background": event.background, "stack": stack},
    }


def as_trace(events: Sequence[Event]) -> str:
    threads = {thread: n for n, thread in enumerate(dict.fromkeys(event.thread for event in events), 1)}
    title = {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "tensorbridge watch"}}
    slices = [_slice(event, threads[event.thread]) for event in events]
    return json.dumps({"traceEvents": [title, *slices], "displayTimeUnit": "ms"})
