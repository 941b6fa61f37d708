"""Random sparse arrays of every format, valid and damaged, and the check that each converts rightly or is refused.

A fault here can crash the interpreter, so tests call `sweep` in a process of its own.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from oracle import among, jax, jnp, kind_of, read, tf, torch

import tensorbridge as bridge

FORMATS = {
    "scipy": ["coo", "csr", "csc", "bsr", "dia", "lil", "dok"],
    "torch": ["coo", "csr", "csc", "bsr", "bsc"],
    "jax": ["BCOO", "BCSR", "COO", "CSR", "CSC"],
    "tensorflow": ["SparseTensor", "IndexedSlices"],
    "sparse": ["COO", "GCXS", "DOK"],
}
HAS_ANY_RANK = hasattr(sp.coo_array, "tensordot")  # SciPy 1.15


class Sample(NamedTuple):
    x: Any
    is_damaged: bool


class Draw:
    """Makes the parts of one array. If `damages`, it spoils one of them when it can."""

    def __init__(self, seed, damages):
        self.random, self.damages, self.is_damaged = np.random.default_rng(seed), damages, False
        self.dtype = self.pick("float32", "float32", "int32", "bool", "complex64")
        self.count = self.pick(0, 1, 3, 7)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def shape(self, *ranks):
        return tuple(self.pick(1, 2, 3, 4) for _ in range(self.pick(*ranks)))

    def values(self, *shape):
        """Quarters, whose sums are exact, and differ from the sums of their casts."""
        whole = self.random.integers(0, 8, shape)
        return np.asarray(whole / 4 if self.dtype in ("float32", "complex64") else whole).astype(self.dtype)

    def _spoils(self, part):
        spoils = self.damages and not self.is_damaged and part.size and self.random.random() < 0.7
        self.is_damaged |= bool(spoils)
        return spoils

    def indices(self, length, *shape, pads=False):
        indices = self.random.integers(0, length + pads, shape).astype("int32")
        return self.spoil(indices, length, pads)

    def spoil(self, indices, length, pads=False):
        if self._spoils(indices):
            indices.flat[self.random.integers(indices.size)] = self.pick(-1, -(2**30), *[length, 2**30] * (not pads))
        return indices

    def coordinates(self, lengths, *batch, pads=False):
        """A matrix with a row for each entry."""
        axes = [self.indices(length, *batch, self.count, pads=pads) for length in lengths]
        return np.stack(axes, -1) if axes else np.empty((*batch, self.count, 0), "int32")

    def pointers(self, length, *batch, has_tail=False):
        pointers = np.sort(self.random.integers(0, self.count + 1, (*batch, length + 1))).astype("int32")
        pointers[..., 0] = 0
        if not has_tail:
            pointers[..., -1] = self.count
        if self.random.random() < 0.5 and self._spoils(pointers):
            pointers.flat[self.random.integers(pointers.size)] = self.pick(-1, self.count + 1, 2**30)
        return pointers

    def shortened(self, values):
        return values[:-1] if self._spoils(values) else values


def _scipy(format, draw):
    """Constructors check some things, so the parts are put in afterwards, as careless code would."""
    shape = draw.shape(1, 2, 3) if format == "coo" and HAS_ANY_RANK else draw.shape(2)
    block = draw.shape(2) if format == "bsr" else ()
    if format == "csr" and HAS_ANY_RANK and draw.pick(True, False, False):
        shape = shape[:1]
    whole = tuple(n * side for n, side in zip(shape, block, strict=True)) if block else shape
    x = getattr(sp, f"{format}_array")(whole, dtype=draw.dtype)
    if format == "coo":
        axes = tuple(draw.coordinates(shape).T.copy())
        vars(x).update({"coords": axes} if hasattr(x, "coords") else {"row": axes[0], "col": axes[1]})
        x.data, x.has_canonical_format = draw.shortened(draw.values(draw.count)), False
    elif format == "dia":
        x.offsets = draw.random.permutation(np.arange(-5, 6, dtype="int32"))[: draw.count]
        x.data = draw.shortened(draw.values(draw.count, draw.pick(1, 3, 6)))
    elif format == "lil":
        for row in range(shape[0]):
            columns = draw.spoil(np.flatnonzero(draw.random.random(shape[1]) < 0.5), shape[1])
            x.rows[row], x.data[row] = columns.tolist(), draw.shortened(draw.values(len(columns))).tolist()
    elif format == "dok":
        entries = zip(map(tuple, draw.coordinates(shape).tolist()), draw.values(draw.count), strict=True)
        dict.update(getattr(x, "_dict", x), entries)
    else:
        major, minor = (1, *shape)[-2:][:: -1 if format == "csc" else 1]
        x.indptr = draw.pointers(major, has_tail=not (block or draw.damages) and draw.pick(True, False))
        x.indices, x.data = draw.indices(minor, draw.count), draw.shortened(draw.values(draw.count, *block))
    return x


def _torch(format, draw):
    dense, unchecked = draw.shape(0, 0, 1, 2), {"check_invariants": False}
    if format == "coo":
        shape = draw.shape(0, 1, 2, 2, 3)
        indices, values = draw.coordinates(shape).T.astype("int64"), draw.values(draw.count, *dense)
        return torch.sparse_coo_tensor(torch.tensor(indices), torch.tensor(values), shape + dense, **unchecked)
    batch, grid, block = draw.shape(0, 0, 1, 2), draw.shape(2), draw.shape(2) if format[0] == "b" else ()
    major, minor = grid[:: 1 if format[-1] == "r" else -1]
    # torch wants them sorted and distinct, and as many in each matrix. It takes others all the same.
    draw.count = min(draw.count, major * minor)
    flat = np.sort(draw.random.random((*batch, major * minor)).argsort(-1)[..., : draw.count], -1)
    pointers = (flat[..., None, :] // minor < np.arange(major + 1)[:, None]).sum(-1)
    if draw.pick(True, False, False):
        flat = flat // minor * minor + draw.random.integers(0, minor, flat.shape)
    if draw.pick(True, False):
        pointers = draw.spoil(pointers, draw.count + 1)
    width = draw.pick(torch.int32, torch.int64)
    indices = [torch.tensor(each, dtype=width) for each in (pointers, draw.spoil(flat % minor, minor))]
    values = torch.tensor(draw.values(*batch, draw.count, *block, *dense))
    shape = (*batch, *(n * side for n, side in zip(grid, block or (1, 1), strict=True)), *dense)
    return torch.sparse_compressed_tensor(
        *indices, values, shape, layout=getattr(torch, f"sparse_{format}"), **unchecked
    )


def _jax(format, draw):
    from jax.experimental import sparse

    is_batched = format[0] == "B"
    batch, dense = (draw.shape(0, 0, 1, 2), draw.shape(0, 0, 1)) if is_batched else ((), ())
    shape = draw.shape(0, 1, 2, 2) if format == "BCOO" else draw.shape(2)
    of_indices, of_values = (tuple(draw.pick(n, n, 1) for n in batch) for _ in range(2))
    if format == "BCOO":
        indices = [draw.coordinates(shape, *of_indices, pads=True)]
    elif format == "COO":
        indices = list(draw.coordinates(shape, pads=True).T)
    else:
        major, minor = shape[:: -1 if format == "CSC" else 1]
        pointers = draw.pointers(major, *of_indices, has_tail=not draw.damages)
        indices = [draw.indices(minor, *of_indices, draw.count, pads=True), pointers]
    parts = tuple(map(jax.device_put, (draw.values(*of_values, draw.count, *dense), *indices)))
    return getattr(sparse, format)(jax.block_until_ready(parts), shape=batch + shape + dense)


def _tensorflow(format, draw):
    if format == "SparseTensor":
        shape = draw.shape(1, 2, 2, 3)
        return tf.SparseTensor(draw.coordinates(shape).astype("int64"), draw.values(draw.count), shape)
    shape = draw.shape(1, 2, 3)
    indices, values = draw.indices(shape[0], draw.count), draw.shortened(draw.values(draw.count, *shape[1:]))
    return tf.IndexedSlices(tf.constant(values), tf.constant(indices), tf.constant(shape))


def _sparse(format, draw):
    import sparse

    dense = draw.values(*(shape := draw.shape(1, 2, 3)))
    x = sparse.COO.from_numpy(dense * (draw.random.random(shape) < 0.5))
    if format == "COO":
        draw.spoil(x.coords[0], shape[0])
    elif format == "GCXS":
        axis = int(draw.random.integers(len(shape)))
        x = sparse.GCXS.from_coo(x, compressed_axes=[axis] if len(shape) > 1 else None)
        x.indices = draw.spoil(x.indices.copy(), math.prod(shape))
    else:
        x = sparse.DOK.from_coo(x)
        x.data[tuple(draw.spoil(np.zeros(len(shape), int), 4).tolist())] = dense.flat[0]
    return x


def sample(library, format, seed):
    draw = Draw(seed, damages=seed[-1] % 3 == 2)
    x = globals()[f"_{library}"](format, draw)
    return Sample(x, draw.is_damaged)


def _check_invariants(x):
    if x.is_sparse:
        how = {"is_coalesced": x.is_coalesced(), "check_invariants": True}
        torch.sparse_coo_tensor(x._indices(), x._values(), x.shape, **how)
    else:
        by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = (x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())
        torch.sparse_compressed_tensor(*indices, x.values(), x.shape, layout=x.layout, check_invariants=True)


def _todense(x):
    """JAX adds no booleans."""
    return jax.tree.map(lambda part: part.astype(jnp.int32) if part.dtype == bool else part, x).todense()


def own_dense(x):
    """What the array's own library says that it holds."""
    library = kind_of(x)
    if library == "torch":
        return read(x.to_dense())
    if library == "jax":
        return read(jax.jit(_todense)(x)).astype(x.dtype)
    if library == "tensorflow" and not len(x.dense_shape):  # it can hold these, and not make them dense
        return read(x.values).sum().astype(x.dtype.as_numpy_dtype)
    if library == "tensorflow":
        values = tf.cast(x.values, tf.int32) if x.dtype == tf.bool else x.values
        indices = x.indices if isinstance(x, tf.SparseTensor) else x.indices[:, None]
        return read(tf.scatter_nd(indices, values, x.dense_shape)).astype(x.dtype.as_numpy_dtype)
    return np.asarray(x.todense())


def _read_sparse(out, source):
    """JAX compiles for each shape, so the plain arrays that we build for it are read without it."""
    if kind_of(out) == "torch" != source:
        _check_invariants(out)
    if kind_of(out) != "jax" or not out.shape or getattr(out, "n_batch", 0) or getattr(out, "n_dense", 0):
        return own_dense(out)
    if hasattr(out, "indptr") and source != "jax":
        make = sp.csc_array if type(out).__name__ == "CSC" else sp.csr_array
        return make((read(out.data), read(out.indices), read(out.indptr)), out.shape).toarray()
    if type(out).__name__ != "BCOO":
        return own_dense(out)
    dense, indices = np.zeros(out.shape, out.dtype), read(out.indices)
    is_used = (indices < out.shape).all(1)
    np.add.at(dense, tuple(indices[is_used].T), read(out.data)[is_used])
    return dense


def _check(x, expected, target, options):
    try:
        out = bridge.convert([x, x] if options.pop("listed", False) else x, target, **options)
    except bridge.UnsupportedArrayError as error:
        if expected is None:
            assert "valid indices" in str(error), error
        else:  # SciPy's is the only sparse type that cannot have every rank
            assert target == "numpy" and options["sparse"] and "sparse=False" in str(error), error
            assert not expected.ndim or (expected.ndim != 2 and not HAS_ANY_RANK), error
        return
    if out is x:  # nothing has read it
        return
    assert expected is not None, "a damaged array was accepted"
    found = _read_sparse(out, kind_of(x)) if options["sparse"] else read(out)
    assert kind_of(out) == ("scipy" if options["sparse"] and target == "numpy" else target)
    wanted = expected.astype(options.get("dtype", expected.dtype))
    assert found.dtype == wanted.dtype and np.array_equal(found, wanted), (found, wanted)


def sweep(library, seeds):
    """Convert arrays of each format in every way. The last line printed names the call that failed."""
    warnings.simplefilter("ignore")
    for seed in range(seeds):
        for n, format in enumerate(FORMATS[library]):
            x, is_damaged = sample(library, format, (n, seed))
            expected = None if is_damaged else own_dense(x)
            cast = {"dtype": "complex64" if "complex" in str(x.dtype) else "int32"}
            for target in among("numpy", "torch", "jax", "tensorflow"):
                for sparse in (True, False):
                    for options in ({}, {"copy": True}, cast, {"listed": True}):
                        print(f"{library} {format}, seed {seed}, to {target}: {sparse=}, {options}", flush=True)
                        is_listed = "listed" in options and not is_damaged
                        wanted = np.stack([expected] * 2) if is_listed else expected
                        _check(x, wanted, target, {"sparse": sparse, "sync": "allow", **options})
            assert is_damaged or np.array_equal(own_dense(x), expected), "the source changed"
