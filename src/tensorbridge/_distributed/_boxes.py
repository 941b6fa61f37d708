"""Boxes: rectangular parts of an array, each a (start, stop) for every axis."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

Box = tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def spell(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def contains(outer: Box, inner: Box) -> bool:
    """An axis with no elements lies anywhere."""
    pairs = zip(outer, inner, strict=True)
    return all(start == stop or (low <= start and stop <= high) for (low, high), (start, stop) in pairs)


def overlap(a: Box, b: Box) -> bool:
    return all(max(first[0], second[0]) < min(first[1], second[1]) for first, second in zip(a, b, strict=True))


def index_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """The slices that take `inner` from an array that holds `outer`."""
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(start - low, stop - low) if start < stop else slice(0, 0) for (low, _), (start, stop) in pairs)


def intervals(boxes: Collection[Box]) -> list[list[tuple[int, int]]]:
    """For each axis, the distinct intervals that the boxes have on it, in order."""
    return [sorted(set(axis)) for axis in zip(*boxes, strict=True)]


def is_grid(boxes: Collection[Box]) -> bool:
    """Whether they make one array when the gaps between them are closed."""
    return len(set(boxes)) == math.prod(map(len, intervals(boxes)))


def cells(boxes: Collection[Box]) -> dict[Box, tuple[int, ...]]:
    """The position of each box in their grid."""
    numbers = [{interval: n for n, interval in enumerate(axis)} for axis in intervals(boxes)]
    return {box: tuple(axis[interval] for axis, interval in zip(numbers, box, strict=True)) for box in boxes}


def packed(boxes: Collection[Box]) -> dict[Box, Box]:
    """Where each box of a grid of equal ones lies, once the gaps are closed."""
    return {
        box: tuple((n * length, (n + 1) * length) for n, length in zip(cell, shape_of(box), strict=True))
        for box, cell in cells(boxes).items()
    }


def union(boxes: Collection[Box]) -> Box | None:
    """The one box that these fill, or None if they leave gaps."""
    hull = tuple((axis[0][0], axis[-1][1]) for axis in intervals(boxes))
    filled = sum(math.prod(shape_of(box)) for box in set(boxes))
    return hull if filled == math.prod(shape_of(hull)) else None
