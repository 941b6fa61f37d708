"""The waits that the releases which wrote reports of versions 1 and 2 did not count.

Such a report cannot list them, so as a baseline it lets them through. The lists here describe those releases, and do
not grow with the rules.
"""

from __future__ import annotations

import contextlib

from ..._core._imports import load
from ..._core._patching import replaced
from ..._runtime._events import RawEvent
from ._places import Place
from ._records import FLUSHED_AT_ONCE, READ_AT_ONCE

_PREDICTED_OPS = frozenset(
    """
    item tolist numpy float int bool index complex np.asarray print format pickle to cpu upload download indexing
    allclose argwhere bincount ctc_loss equal masked_select nonzero one_hot repeat_interleave to_numpy convert_tree
    linalg linalg_eig linalg_eigh linalg_lstsq linalg_svd unique unique_consecutive unique_dim unique_dim_consecutive
    """.split()
)


def overlooked(raw: RawEvent, place: Place) -> bool:
    if raw.op in (READ_AT_ONCE, FLUSHED_AT_ONCE):
        return True
    if raw.kind != "predicted":
        return False
    is_parameter_upload = raw.op == "upload" and any(frame.name == "broadcast_all" for frame in place.stack)
    return raw.op not in _PREDICTED_OPS or is_parameter_upload or place.is_disabled_scaler


def leaving_results_unplaced() -> contextlib.AbstractContextManager[None]:
    """Inside, prediction does not follow torch tensors through our own conversions.

    A wait on such a tensor looks like any other, so it cannot be let through afterwards.
    """
    return replaced(load("...backends._torch._own_calls", __package__), "place", lambda *args: args[-1])
