"""Whatever a refusal advises works, and changes no value without saying so. The advice is read from the message."""

import contextlib
import decimal
import random
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
from oracle import BACKENDS, aligned, dtype_named, have, jax, jnp, make, read, tf, torch, x64
from test_inputs import da, pa, pd, pl, units

import tensorbridge as bridge

BIG = 2**53 + 1
MATRIX = [[0, 1.5], [2, 0]]
ADMITS_LOSS = re.compile(r"to round (it|them)|wrap around|overflow to infinity|If yours allow it")
CODE = re.compile(
    r"np\.(?:where|ma\.filled)\(.*?value.*?\)|jax\.random\.key_data\(x\)|x\.\w+(?= to say)"
    r"|(?:\(x - x\.min\(\)\)|x) / np\.timedelta64\(.*?\)|x\.\w+\(.*?\)"
)


def typed(values, name):
    return aligned(np.array(values).astype(dtype_named(name)), 8)


def scipy_matrix(format):
    from scipy import sparse

    return sparse.coo_array(np.float32(MATRIX)).asformat(format)


def jax_matrix():
    from jax.experimental import sparse

    return sparse.BCOO.fromdense(jnp.array(MATRIX))


def read_only(values):
    values.flags.writeable = False
    return values


# The libraries that it needs, how to make it, and its values once masks and nulls are 0 and text and times are numbers.
INPUTS = {
    "plain": ("", lambda: aligned(np.float32(MATRIX)), MATRIX),
    "transposed": ("", lambda: aligned(np.float32(MATRIX)).T, np.transpose(MATRIX)),
    "reversed": ("", lambda: np.float32([1, 2])[::-1], [2, 1]),
    "misaligned": ("", lambda: aligned(np.float32([1, 2]), 4), [1, 2]),
    "read-only": ("", lambda: read_only(np.float32([1, 2])), [1, 2]),
    "swapped": ("", lambda: np.array([1, 70000], ">i4"), [1, 70000]),
    "wide integers": ("", lambda: np.array([1, BIG]), [1, BIG]),
    "wide unsigned": ("", lambda: np.array([2**63 + 1], np.uint64), [2**63 + 1]),
    "wide floats": ("", lambda: np.array([0.1, 1e300]), [0.1, 1e300]),
    "uint16": ("", lambda: typed([1, 65535], "uint16"), [1, 65535]),
    "long doubles": ("", lambda: np.array([1, 2], np.longdouble), [1, 2]),
    "bfloat16": ("", lambda: typed([1, 2.0**100], "bfloat16"), [1, 2.0**100]),
    "float8": ("", lambda: typed([1, 0.5], "float8_e4m3b11fnuz"), [1, 0.5]),
    "int4": ("", lambda: typed([-8, 7], "int4"), [-8, 7]),
    "durations": ("", lambda: np.array([1, 2**33], "m8[s]"), [1, 2**33]),
    "dates": ("", lambda: np.array(["2020-01-01", "2020-01-02"], "M8[D]"), [0, 86400]),
    "text": ("", lambda: np.array(["a", "b", "a"]), [0, 1, 0]),
    "object numbers": ("", lambda: np.array([[decimal.Decimal("9.50"), 2]]), [[9.5, 2]]),
    "records": ("", lambda: np.array([(1, 2.5)], "i4,f4"), [1]),
    "masked": ("", lambda: np.ma.array([1, -999], mask=[0, 1]), [1, 0]),
    "huge integer": ("", lambda: 2**70 + 1, 2**70 + 1),
    "list of wide integers": ("", lambda: [1, 2**40], [1, 2**40]),
    "list of two kinds": ("", lambda: [BIG, 0.5], [BIG, 0.5]),
    "ragged list": ("", lambda: [[1, 2], [3]], [[1, 2], [3, 0]]),
    "dict": ("", lambda: {"a": np.float32([1, 2])}, [1, 2]),
    "parameter": ("torch", lambda: torch.nn.Parameter(torch.ones(2)), [1, 1]),
    "quantized": ("torch", lambda: torch.quantize_per_tensor(torch.tensor([1.0, 2]), 1, 0, torch.quint8), [1, 2]),
    "nested": ("torch", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]), [[1, 1], [1, 0]]),
    "mkldnn": ("torch", lambda: torch.ones(2).to_mkldnn(), [1, 1]),
    "masked tensor": ("torch", lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([1, 0]) > 0), [1, 0]),
    "complex32": ("torch", lambda: torch.tensor([1 + 2j]).to(torch.complex32), [1 + 2j]),
    "torch COO": ("torch scipy", lambda: torch.tensor(MATRIX).to_sparse(), MATRIX),
    "torch CSR": ("torch scipy", lambda: torch.tensor(MATRIX).to_sparse_csr(), MATRIX),
    "jax array": ("jax", lambda: make("jax", np.float32(MATRIX)), MATRIX),
    "random key": ("jax", lambda: jax.random.key(7), [0, 7]),
    "jax sparse": ("jax scipy", jax_matrix, MATRIX),
    "variable": ("tensorflow", lambda: tf.Variable([1.0, 2.0]), [1, 2]),
    "ragged tensor": ("tensorflow", lambda: tf.ragged.constant([[1, 2], [3]]), [[1, 2], [3, 0]]),
    "tensorflow sparse": ("tensorflow scipy", lambda: tf.sparse.from_dense(MATRIX), MATRIX),
    "mxnet array": ("mxnet", lambda: make("mxnet", np.float32(MATRIX)), MATRIX),
    "scipy CSC": ("scipy", lambda: scipy_matrix("csc"), MATRIX),
    "scipy LIL": ("scipy", lambda: scipy_matrix("lil"), MATRIX),
    "arrow nulls": ("pyarrow", lambda: pa.array([BIG, None]), [BIG, 0]),
    "polars nulls": ("polars", lambda: pl.Series([7, None]), [7, 0]),
    "pandas nulls": ("pandas", lambda: pd.Series([7, None], dtype="Int32"), [7, 0]),
    "columns of two kinds": ("pandas", lambda: pd.DataFrame({"a": [BIG], "b": [0.5]}), [[BIG, 0.5]]),
    "masked blocks": ("dask", lambda: da.from_array(np.ma.array([1, -999], mask=[0, 1]), chunks=1), [1, 0]),
    "quantity": ("astropy", lambda: np.float32([45]) * units.deg, [45]),
}
OPTIONS = {
    "copy": [None, None, False, True],
    "order": ["K", "K", "C", "F"],
    "writable": [None, None, True, False],
    "literals": [None, None, "native"],
    "sparse": [None, None, True, False],
}


class Attempt(NamedTuple):
    x: Any
    options: dict
    lossy: str
    in_tree: bool = False
    x64: bool = False
    admitted: bool = False  # a message has said that values will change

    def with_options(self, **changes):
        return self._replace(options=self.options | changes)


def padded(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


def with_dtype(attempt, kind, name, message):
    admitted = attempt.admitted or bool(ADMITS_LOSS.search(message)) or "say that it is meant" in message
    return attempt.with_options(dtype={kind: name} if kind else name)._replace(admitted=admitted)


def remedies(attempt, message):
    """Each way that the message offers, as a reader would carry it out."""
    x, advice = attempt.x, message.partition(". ")[2]
    for name, value in re.findall(r'\b(copy|sparse|order|sync|writable)=(None|True|False|"\w+")', advice):
        if not re.search(rf"Leave out {name}=", advice):
            yield attempt.with_options(**{name: eval(value)})
    for name in re.findall(r"Leave out (\w+)=", advice):
        yield attempt.with_options(**{name: None})
    for kind, name in re.findall(r'dtype=(?:\{"([\w ]+)": )?"(\w+)"', advice):
        yield with_dtype(attempt, kind, name, message)
    if listed := re.search(r'dtype=(?:\{"([\w ]+)": \.\.\.\})? with one (of|that[^:]*): (.*)\.', advice):
        if listed[2] == "of":  # a free choice, which promises nothing
            assert "float32" in listed[3]
            yield with_dtype(attempt, listed[1], "float32", message)._replace(admitted=True)
        else:
            yield from (with_dtype(attempt, listed[1], name, message) for name in listed[3].split(", "))
    if "Pass a wider dtype=" in advice:
        yield attempt.with_options(dtype="int64")
    if "jax_enable_x64" in advice:
        yield attempt._replace(x64=True)
    if "convert_tree" in advice:
        yield attempt._replace(in_tree=True)
    for code in CODE.findall(advice):
        yield attempt._replace(x=eval(code, {"np": np, "jax": jax, "torch": torch, "x": x, "value": 0}))
    in_words = {
        "np.unique(x, return_inverse=True)": lambda: np.unique(x, return_inverse=True)[1],
        "fields one at a time": lambda: x[x.dtype.names[0]],
        "Pad the rows": lambda: padded(x),
        "(fill_null, fillna)": lambda: (getattr(x, "fill_null", None) or x.fillna)(0),
    }
    yield from (attempt._replace(x=do()) for words, do in in_words.items() if words in advice)
    if "tensorbridge.empty()" in advice and type(x) is np.ndarray:
        yield attempt._replace(x=aligned(x))


def dense(result):
    if str(getattr(result, "dtype", "")) == "torch.complex32":  # older ml_dtypes has none
        result = result.to(torch.complex64)
    for method in ("toarray", "todense", "to_dense"):
        if hasattr(result, method):
            return read(getattr(result, method)())
    return read(tf.sparse.to_dense(tf.sparse.reorder(result)) if "Sparse" in type(result).__name__ else result)


def is_not_dense(x):
    """Such an array is copied whole within its framework, which test_within_a_framework.py checks."""
    is_wrapper = type(x).__name__ in ("MaskedArray", "MaskedTensor", "RaggedTensor", "PRNGKeyArray")
    return is_wrapper or getattr(x, "is_nested", False)


def follow(attempt, target, expected, seen=()):
    """Returns how many refusals were met. One remedy may lead to another refusal, but never back."""
    try:
        with (
            x64() if attempt.x64 else contextlib.nullcontext(),
            bridge.policy(lossy=attempt.lossy, sync="allow"),
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            result = (bridge.convert_tree if attempt.in_tree else bridge.convert)(attempt.x, target, **attempt.options)
            if result is attempt.x or (type(result) is type(attempt.x) and is_not_dense(result)):
                return 0
            values = dense(result["a"] if type(result) is dict else result)
    except bridge.BridgeError as error:
        message = str(error)
    else:
        told = attempt.admitted or any(each.category is bridge.LossyConversionWarning for each in warned)
        if values.dtype.kind not in "SUOmM" and not values.dtype.names and not told:
            assert values.tolist() == np.array(expected, object).tolist(), (attempt, target, seen)
        return 0
    assert message not in seen, f"to {target}, the advice goes in a circle: {[*seen, message]}"
    ways = list(remedies(attempt, message))
    assert ways, f"to {target}, nothing to do about: {message}"
    ways = random.Random(message).sample(ways, min(len(ways), 3))
    return 1 + sum(follow(way, target, expected, (*seen, message)) for way in ways)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name, (needed, *_) in INPUTS.items() if all(map(have, needed.split()))])
def test_following_the_advice_succeeds_and_keeps_the_values(name):
    _, make_input, expected = INPUTS[name]
    draw, refusals = random.Random(name), 0
    for target in BACKENDS:
        for n in range(8):
            drawn = {option: draw.choice(values) for option, values in OPTIONS.items()}
            options = [{}, {"copy": False, "order": "F", "writable": True}, drawn][min(n, 2)]
            x, in_tree = make_input(), n % 4 == 3 and bridge.is_array(make_input())
            refusals += follow(Attempt(x, options, draw.choice(["raise", "warn"]), in_tree), target, expected)
    assert refusals or "tensorflow" not in BACKENDS  # the others take some of these as they come
