"""OpenCV as a rival for image layouts. It cannot read a strided view, so it is given the memory under one."""

from __future__ import annotations

import importlib
from typing import Any

from .._core._dtypes import NDArray

# For each layout: how to get `stored` back from the view, and the call that rearranges it.
_WAYS: dict[str, tuple[Any, str]] = {
    "transposed": (lambda x: x.T, "cv2.transpose(stored)"),
    "reversed": (lambda x: x[::-1, ::-1], "cv2.flip(stored, -1)"),
    "channel-flip": (
        lambda x: x[..., ::-1].reshape(-1, *x.shape[-2:]),
        "cv2.cvtColor(stored, cv2.COLOR_BGR2RGB).reshape(x.shape)",
    ),
    "nhwc-to-nchw": (lambda x: x.transpose(0, 2, 3, 1), "split_each(cv2, stored, np.empty(x.shape, x.dtype))"),
    "nchw-to-nhwc": (lambda x: x.transpose(0, 3, 1, 2), "merge_each(cv2, stored, np.empty(x.shape, x.dtype))"),
}


def _split_each(cv2: Any, images: NDArray, out: NDArray) -> NDArray:
    for image, planes in zip(images, out, strict=True):
        cv2.split(image, tuple(planes))
    return out


def _merge_each(cv2: Any, images: NDArray, out: NDArray) -> NDArray:
    for planes, image in zip(images, out, strict=True):
        cv2.merge(tuple(planes), image)
    return out


def expression(layout: str, shape: tuple[int, ...] | None) -> str | None:
    """What makes a C-ordered NumPy array of `x`. A `shape` that the user chose may be no image's."""
    if shape and layout == "channel-flip" and (len(shape) not in (3, 4) or shape[-1] != 3):
        return None
    if shape and layout == "reversed" and len(shape) != 2:
        return None
    return _WAYS[layout][1] if layout in _WAYS else None


def names(x: NDArray, layout: str) -> dict[str, Any]:
    """Those that `expression` uses."""
    stored = _WAYS[layout][0](x)
    return {
        "cv2": importlib.import_module("cv2"),
        "stored": stored,
        "split_each": _split_each,
        "merge_each": _merge_each,
    }
