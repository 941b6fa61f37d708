"""Every transform in every direction, against the native one, finite differences and the table in the docs."""

import pytest
from derivatives import CALLEES, WAYS, documented, outcome
from oracle import needs

CELLS = [(caller, way, callee) for caller in WAYS for way in WAYS[caller] for callee in CALLEES if callee != caller]
# Between them these use every rule, so they run on each version of the frameworks.
EVERYWHERE = {"`hessian`", "`vmap` of `grad`", "`grad` of `checkpoint`", "`ForwardAccumulator` of `gradient`"}
EVERYWHERE |= {"`create_graph=True`", "`gradient` of `vectorized_map`"}


@pytest.mark.parametrize(
    ("caller", "way", "callee"),
    [
        pytest.param(*cell, marks=[needs(cell[0], cell[2]), *([] if cell[1] in EVERYWHERE else [pytest.mark.once])])
        for cell in CELLS
    ],
)
def test_it_is_right_or_refused_as_the_docs_say(caller, way, callee):
    assert outcome(caller, way, callee) == documented()[caller, way, callee]


def test_the_table_is_complete():
    assert list(documented()) == CELLS, "run tests/derivatives.py"
