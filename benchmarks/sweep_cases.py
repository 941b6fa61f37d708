"""The calls of the sweep. They are products of the tables below, so one more row there is timed with all the others."""

from __future__ import annotations

import array
import collections
import dataclasses
import importlib
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from common import NAMES, bridge, jax, tf, torch

from tensorbridge.backends import ArrayInfo, Backend, Capabilities


class Case(NamedTuple):
    """One call of ours, with the hand-written code that might do the same. Each is a statement about `x`."""

    group: str
    name: str
    make: Callable[[int], Any]
    ours: str
    idioms: list[str]


class Source(NamedTuple):
    """A kind of input."""

    make: Callable[[int], Any]
    readings: tuple[str, ...] = ("np.asarray({})",)  # ways to get it into NumPy, or into its own framework
    needs: str = ""  # the option without which it is refused
    group: str = "arrays"


class Target(NamedTuple):
    """A framework, as it is used by hand."""

    constructors: tuple[str, ...]
    copy: str
    cast: str  # to `dtype`
    dtype: str = "float64"


def values(n: int, dtype: str = "float32") -> np.ndarray:
    """16 to 48 numbers, which differ from call to call."""
    return np.arange(n, n + 16 + 8 * (n % 5), dtype=dtype)


def matrix(n: int) -> np.ndarray:
    return values(n).reshape(-1, 4)


def tensor(n: int) -> Any:
    return torch.tensor(values(n))


def read_only(n: int) -> np.ndarray:
    return np.frombuffer(values(n).tobytes(), "float32")


class Grid:
    def __init__(self, cells: np.ndarray) -> None:
        self.cells = cells


class Grids(Backend):
    """A plug-in with the five required methods, and no more."""

    name = "grid"
    _can = Capabilities("grid")

    def owns(self, x: object) -> bool:
        return type(x) is Grid

    def capabilities(self) -> Capabilities:
        return self._can

    def describe(self, x: Grid) -> ArrayInfo:
        return ArrayInfo.of_view("grid", x.cells)

    def export(self, x: Grid) -> np.ndarray:
        return x.cells

    def adopt(self, view: np.ndarray, device: Any) -> Grid:
        return Grid(view)


class Exposed:
    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.data


@dataclasses.dataclass
class Record:
    a: Any
    b: Any


Pair = collections.namedtuple("Pair", "a b")
Tagged, Image = type("Tagged", (np.ndarray,), {}), type("Image", (torch.Tensor,), {})
LIBRARIES = {
    alias: importlib.import_module(name)
    for alias, name in {
        "pd": "pandas",
        "pl": "polars",
        "pa": "pyarrow",
        "sp": "scipy.sparse",
        "xp": "array_api_strict",
        "pil": "PIL.Image",
        "mlx": "mlx.core",
        "mxnet": "mxnet",
    }.items()
    if importlib.util.find_spec(name.partition(".")[0])
}
pd, pl, pa, sp, xp, pil, mlx, mxnet = map(LIBRARIES.get, ("pd", "pl", "pa", "sp", "xp", "pil", "mlx", "mxnet"))

OF_TENSOR = ("{}.numpy()", "{}.numpy(force=True)")
OF_TABLE = ("{}.to_numpy()", "np.asarray({})")
SOURCES = {
    "ndarray": Source(values),
    "transposed ndarray": Source(lambda n: matrix(n).T),
    "reversed ndarray": Source(lambda n: values(n)[::-1]),
    "read-only ndarray": Source(read_only),
    "float64 ndarray": Source(lambda n: values(n, "float64")),
    "empty ndarray": Source(lambda n: np.empty((0, 4), "float32")),
    "ndarray subclass": Source(lambda n: values(n).view(Tagged)),
    "NumPy scalar": Source(np.float32),
    "tensor": Source(tensor, OF_TENSOR),
    "transposed tensor": Source(lambda n: torch.tensor(matrix(n)).T, OF_TENSOR),
    "0-d tensor": Source(lambda n: torch.tensor(n / 2), OF_TENSOR),
    "tensor that needs a gradient": Source(lambda n: tensor(n).requires_grad_(), OF_TENSOR),
    "Parameter": Source(lambda n: torch.nn.Parameter(tensor(n)), OF_TENSOR),
    "tensor subclass": Source(lambda n: tensor(n).as_subclass(Image), OF_TENSOR),
    "conjugate tensor": Source(lambda n: (tensor(n) * (1 + 1j)).conj(), OF_TENSOR),
    "JAX array": Source(lambda n: jax.device_put(values(n))),
    "TensorFlow tensor": Source(lambda n: tf.constant(values(n)), ("np.asarray({})", "{}.numpy()")),
    "0-d TensorFlow tensor": Source(lambda n: tf.constant(np.float32(n) + 0.5)),
    "tf.Variable": Source(lambda n: tf.Variable(values(n)), ("{}.numpy()",)),
    "float": Source(lambda n: n / 2),
    "native float": Source(lambda n: n / 2, needs="literals='native'"),
    "list of integers": Source(lambda n: list(range(n, n + 24))),
    "native list": Source(lambda n: [n / 2, 1.0, 2.0], ("np.array({}, 'float32')",), "literals='native'"),
    "nested list": Source(lambda n: [[n, 1.5, 2.0]] * 4),
    "list of ndarrays": Source(lambda n: [values(n) for _ in range(4)]),
    "list of tensors": Source(lambda n: [tensor(n) for _ in range(4)], ("torch.stack({})", "torch.stack({}).numpy()")),
    "list of tensors that need a gradient": Source(
        lambda n: [tensor(n).requires_grad_() for _ in range(4)],
        ("torch.stack({})", "torch.stack({}).numpy(force=True)"),
    ),
    "text": Source(lambda n: f"label {n}", needs="unsupported='keep'"),
    "array.array": Source(lambda n: array.array("f", values(n))),
    "memoryview": Source(lambda n: memoryview(values(n))),
    "`__array__`": Source(lambda n: Exposed(values(n))),
    "plug-in": Source(lambda n: Grid(values(n)), ("{}.cells",)),
}
OPTIONAL_SOURCES = {
    "pd": {
        "pandas Series": Source(lambda n: pd.Series(values(n)), OF_TABLE, group="tables"),
        "nullable Series": Source(
            lambda n: pd.Series(values(n), dtype="Float32"), ("{}.to_numpy('float32')",), group="tables"
        ),
        "pandas frame": Source(lambda n: pd.DataFrame(matrix(n)), OF_TABLE, group="tables"),
        "mixed pandas frame": Source(
            lambda n: pd.DataFrame({"a": values(n, "int16"), "b": values(n)}), OF_TABLE, group="tables"
        ),
    },
    "pl": {
        "polars Series": Source(lambda n: pl.Series(values(n)), OF_TABLE, group="tables"),
        "polars Array column": Source(lambda n: pl.Series(matrix(n)), OF_TABLE, group="tables"),
        "mixed polars frame": Source(
            lambda n: pl.DataFrame({"a": values(n, "int16"), "b": values(n)}), OF_TABLE, group="tables"
        ),
    },
    "pa": {
        "Arrow array": Source(lambda n: pa.array(values(n)), OF_TABLE, group="tables"),
        "Arrow booleans": Source(lambda n: pa.array(values(n) > 9), ("{}.to_numpy(False)",), group="tables"),
        "Arrow table": Source(lambda n: pa.table({"a": values(n), "b": values(n)}), group="tables"),
    },
    "sp": {
        # The indices are checked, as ours are: without that, SciPy and torch write wherever they point.
        "CSR, made dense": Source(
            lambda n: sp.csr_array(matrix(n) % 3), ("({0}.check_format() or {0}.toarray())",), "sparse=False"
        ),
        "CSR": Source(
            lambda n: sp.csr_array(matrix(n) % 3),
            ("csr_tensor({})", "jax_bcsr({})", "jax_bcsr({}, 'float16')", "tf_sparse({})"),
            "sparse=True",
        ),
    },
    "xp": {"array-API array": Source(lambda n: xp.asarray(values(n)), ("np.from_dlpack({})",))},
    "pil": {"PIL image": Source(lambda n: pil.fromarray(matrix(n).astype("uint8")))},
    "mlx": {"MLX array": Source(lambda n: mlx.array(values(n)), group="MLX")},
    "mxnet": {"MXNet array": Source(lambda n: mxnet.np.array(values(n)), ("{}.asnumpy()",))},
}
TARGETS = {
    "numpy": Target(("{}", "np.asarray({})", "np.array({})"), "{}.copy()", "{}.astype('float64')"),
    "torch": Target(("{}", "torch.from_numpy({})", "torch.tensor({})"), "{}.clone()", "{}.to(torch.float64)"),
    "jax": Target(("{}", "jax.device_put({})", "jnp.array({})"), "{}.copy()", "{}.astype('float16')", "float16"),
    "tensorflow": Target(("{}", "tf.constant({})"), "tf.raw_ops.DeepCopy(x={})", "tf.cast({}, 'float64')"),
}
OPTIONAL_TARGETS = {
    "mlx": Target(("{}", "mlx.array({})", "mlx_array({})"), "mlx.array({})", "{}.astype(mlx.float16)", "float16"),
    "mxnet": Target(("{}", "mxnet_array({})"), "{}.copy()", "{}.astype('float64')"),
}
# Each option, with what may be done for it by hand: in NumPy before the constructor, and in the target after it.
OPTIONS: dict[str, Callable[[Target], tuple[str, list[str], list[str]]]] = {
    "": lambda target: ("", ["{}.copy()"], []),
    "copy": lambda target: ("copy=True", ["{}.copy()"], [target.copy]),
    "dtype": lambda target: (f"dtype='{target.dtype}'", [f"{{}}.astype('{target.dtype}')"], [target.cast]),
    "order": lambda target: ("order='C'", ["{}.copy()", "np.ascontiguousarray({})"], ["{}.contiguous()"]),
}
# How to build a tree of two arrays, and how to map `f` over it by hand.
CONTAINERS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "dict": (lambda a, b: {"a": a, "b": b, "id": "text"}, "{'a': f(x['a']), 'b': f(x['b']), 'id': x['id']}"),
    "list": (lambda a, b: [a, b], "[f(x[0]), f(x[1])]"),
    "nested dict": (
        lambda a, b: {"in": {"a": a}, "out": (b,)},
        "{'in': {'a': f(x['in']['a'])}, 'out': (f(x['out'][0]),)}",
    ),
    "named tuple": (Pair, "Pair(f(x.a), f(x.b))"),
    "dataclass": (Record, "dataclasses.replace(x, a=f(x.a), b=f(x.b))"),
    "OrderedDict": (
        lambda a, b: collections.OrderedDict(a=a, b=b),
        "collections.OrderedDict((key, f(each)) for key, each in x.items())",
    ),
}
LEAVES = {"numpy": "ndarray", "torch": "tensor", "jax": "JAX array", "tensorflow": "TensorFlow tensor"}


def centred(x: np.ndarray, shape: tuple[int, ...] = (), note: Any = None) -> np.ndarray:
    return x - x[0]


def of_batch(batch: dict[str, np.ndarray]) -> np.ndarray:
    return batch["a"] - batch["b"]


def increment(x: np.ndarray) -> np.ndarray:
    x += 1
    return x


def increment_as(x: Any, to: str) -> Any:
    with bridge.borrow(x, to) as loan:
        return increment(loan)


def error(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    return np.abs(guess - truth)


def mlx_array(x: np.ndarray) -> Any:
    return mlx.array(x, dtype=getattr(mlx, x.dtype.name))


def mxnet_array(x: np.ndarray) -> Any:
    return mxnet.np.array(x, dtype=x.dtype)


def csr_tensor(x: Any) -> Any:
    parts = map(torch.from_numpy, (x.indptr, x.indices, x.data))
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=True)


def jax_bcsr(x: Any, dtype: str = "float32") -> Any:
    sparse = importlib.import_module("jax.experimental.sparse")
    return sparse.BCSR(jax.device_put((x.data.astype(dtype), x.indices, x.indptr)), shape=x.shape)


def tf_sparse(x: Any) -> Any:
    entries = x.tocoo()
    return tf.SparseTensor(np.stack([entries.row, entries.col], 1).astype("int64"), entries.data, x.shape)


DECORATED = {
    "plain": bridge.accepts("numpy")(centred),
    "ignoring": bridge.accepts("numpy", ignore="note")(centred),
    "batched": bridge.accepts("numpy")(of_batch),
    "writing": bridge.accepts("numpy", inplace="x")(increment),
    "metric": bridge.accepts("numpy", arrays=("truth", "guess"), mixed="follow", detach=True)(error),
}
# A decorated call, and the same by hand, where {0} is `x` in NumPy.
CALLS = {
    "one array": ("plain(x)", "centred({0})"),
    "a shape tuple": ("plain(x, (2, 3))", "centred({0}, (2, 3))"),
    "ignore=": ("ignoring(x, note=[x])", "centred({0}, note=[x])"),
    "a dict": ("batched({'a': x, 'b': x})", "of_batch({{'a': {0}, 'b': {0}}})"),
    "inplace=": ("writing(x)", "increment({0})"),
    "a list beside it": ("metric([1.0], x)", "error(np.array([1.0]), {0})"),
}
HELPERS = {
    **NAMES,
    **LIBRARIES,
    **DECORATED,
    **{
        each.__name__: each
        for each in (
            centred,
            of_batch,
            increment,
            increment_as,
            error,
            mlx_array,
            mxnet_array,
            csr_tensor,
            jax_bcsr,
            tf_sparse,
        )
    },
    **{each.__name__: each for each in (Pair, collections, dataclasses)},
}


def idioms(source: Source, target: Target, before: list[str], after: list[str], x: str = "x") -> list[str]:
    """Every way of reading, adjusting, constructing and adjusting again. Most fail, or give something else."""
    ways = itertools.product(("{}", *source.readings), ("{}", *before), target.constructors, ("{}", *after))
    return list(dict.fromkeys(d.format(c.format(b.format(a.format(x)))) for a, b, c, d in ways))


def conversions() -> Iterator[Case]:
    sources = SOURCES | {name: each for key in LIBRARIES for name, each in OPTIONAL_SOURCES[key].items()}
    targets = TARGETS | {name: each for name, each in OPTIONAL_TARGETS.items() if name in LIBRARIES}
    for (name, source), (to, target), option in itertools.product(sources.items(), targets.items(), OPTIONS.values()):
        argument, before, after = option(target)
        ours = f"bridge.to_{to}({', '.join(filter(None, ('x', source.needs, argument)))})"
        title = ", ".join(filter(None, (f"{name} → {to}", argument)))
        yield Case(source.group, title, source.make, ours, idioms(source, target, before, after))


def _over_tree(by_hand: str, source: Source, target: Target) -> list[str]:
    leaves = re.findall(r"\bf\(([^()]*)\)", by_hand)
    found = []
    for idiom in idioms(source, target, ["{}.copy()"], [], "LEAF"):
        code = by_hand
        for leaf in leaves:
            code = code.replace(f"f({leaf})", idiom.replace("LEAF", leaf))
        found.append(code)
    return found


def trees() -> Iterator[Case]:
    for (kind, (build, by_hand)), framework in itertools.product(CONTAINERS.items(), LEAVES):
        source = SOURCES[LEAVES[framework]]

        def make(n: int, build: Any = build, leaf: Any = source.make) -> Any:
            return build(leaf(n), leaf(n + 1))

        for to, target in TARGETS.items():
            if to != framework:
                ours = f"bridge.convert_tree(x, '{to}')"
                yield Case("trees", f"{kind} of {framework} → {to}", make, ours, _over_tree(by_hand, source, target))
        if framework != "numpy":
            by_numpy = _over_tree(by_hand, source, TARGETS["numpy"])
            yield Case("fetch", f"fetch, {kind} of {framework}", make, "bridge.fetch(x).result()", by_numpy)


def calls() -> Iterator[Case]:
    for framework, leaf in LEAVES.items():
        source, target = SOURCES[leaf], TARGETS[framework]
        if framework == "numpy":
            continue
        readings = [reading.format("x") for reading in source.readings]
        for shape, (ours, by_hand) in CALLS.items():
            found = [make.format(by_hand.format(x)) for x in readings for make in target.constructors]
            yield Case("accepts", f"`@accepts`, {shape}, from {framework}", source.make, ours, found)
    for name, make in {
        "tensor": SOURCES["0-d tensor"].make,
        "JAX array": lambda n: jax.device_put(np.float32(n)),
    }.items():
        yield Case(
            "fetch", f"fetch, 0-d {name}", make, "bridge.fetch(x, scalars=True).result()", ["x.item()", "float(x)"]
        )


def loans() -> Iterator[Case]:
    for name, to, idiom in [("tensor", "numpy", "x.numpy()"), ("ndarray", "torch", "torch.from_numpy(x)")]:
        yield Case(
            "borrow", f"borrow, {name} as {to}", SOURCES[name].make, f"increment_as(x, '{to}')", [f"increment({idiom})"]
        )


def all_cases() -> list[Case]:
    bridge.register_backend(Grids())
    return [*conversions(), *trees(), *calls(), *loans()]
