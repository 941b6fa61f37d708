"""The strided copy against NumPy: vectorised and portable, on one thread and on several."""

import itertools
import mmap
import os
import platform
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import STANDARD, dtype_named, random_bits, run_python

import tensorbridge as bridge
from tensorbridge._core._copy import kernel_for
from tensorbridge._native import accelerator

pytestmark = pytest.mark.skipif(accelerator is None, reason="the accelerator is off")
SIZES = ["uint8", "uint16", "uint32", "uint64", "complex128"]


def check(source, dtype=None, order="C"):
    dtype = np.dtype(dtype or source.dtype.newbyteorder("="))
    expected = source.astype(dtype, order=order).tobytes()
    for simd, threads in ((True, 1), (False, 1), (True, 3)):
        # Exactly the size of the result, so that a sanitizer sees any write past its end.
        out = np.full(source.shape, 1, dtype, order=order)
        assert accelerator.copy(out, source, kernel_for(source.dtype, dtype, False), simd, threads)
        assert out.tobytes() == expected


def exact_block(shape, name):
    return random_bits(shape, name).copy()


@st.composite
def views(draw, names):
    lengths = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 33, 64, 67, 130, 257, 1031])
    shape = draw(st.lists(lengths, min_size=1, max_size=5))
    while np.prod(shape) > 300_000:
        shape[int(np.argmax(shape))] //= 3
    array = exact_block(shape, draw(st.sampled_from(names)))
    steps = st.sampled_from([1, 1, 1, 1, -1, -1, 2, -2, 3])
    array = array[tuple(slice(draw(st.sampled_from([None, None, 1])), None, draw(steps)) for _ in shape)]
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    if draw(st.integers(0, 5)) == 0:
        axis = draw(st.integers(0, array.ndim))
        array = np.expand_dims(array, axis)
        array = np.broadcast_to(array, (*array.shape[:axis], 3, *array.shape[axis + 1 :]))
    return array


@settings(max_examples=600)
@given(views(SIZES), st.sampled_from("CF"), st.booleans())
def test_any_view(view, order, swapped):
    check(view.view(view.dtype.newbyteorder()) if swapped else view, order=order)


@settings(max_examples=300)
@given(
    views(["int8", "uint16", "int32", "int64"]),
    st.sampled_from(["uint8", "int64", "float32", "float64"]),
    st.booleans(),
)
def test_any_view_with_a_cast(view, dtype, swapped):
    check(view.view(view.dtype.newbyteorder()) if swapped else view, dtype)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 7, 9, 15, 16, 21, 70])
def test_image_layouts(name, channels):
    images = exact_block((2, 37, 41, channels), name)
    planes = exact_block((2, channels, 37, 41), name)
    for view in (images[..., ::-1], images[..., :-1], images[:, :, ::-1], images.transpose(0, 3, 1, 2)):
        check(view)
    check(images.transpose(0, 2, 1, 3))
    check(planes.transpose(0, 2, 3, 1))
    check(planes[:, ::-1].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("name", SIZES)
def test_arrays_large_enough_for_prefetching_and_streaming(name):
    rows = 4_500_000 // np.dtype(name).itemsize // 1021
    block = exact_block((rows, 1021), name)
    for view in (block, block.T, np.rot90(block), block[::2, ::2].T, block.view(block.dtype.newbyteorder()).T):
        check(view)
    check(exact_block((rows // 3, 1021, 3), name).transpose(1, 0, 2))


def permuted(seed, nbytes):
    """A block of about `nbytes`, with short and long axes mixed at random, some reversed or stepped."""
    rng = np.random.default_rng(seed)
    name = SIZES[seed % len(SIZES)]
    items = nbytes // np.dtype(name).itemsize
    shape = np.maximum(2, items ** rng.dirichlet(np.ones(rng.integers(2, 7)))).astype(int)
    shape[shape.argmax()] = -(-shape.max() * items // shape.prod())
    steps = rng.choice([1, -1, 2], len(shape), p=[0.75, 0.2, 0.05])
    block = np.frombuffer(rng.bytes(int(np.prod(shape * abs(steps))) * np.dtype(name).itemsize), name)
    block = block.reshape(shape * abs(steps)).copy()
    return block[tuple(slice(None, None, step) for step in steps)].transpose(rng.permutation(len(shape)))


@pytest.mark.parametrize(("nbytes", "cases"), [(40_000, 400), (2_200_000, 40), (8_500_000, 30)])
def test_short_and_long_axes_in_any_order(nbytes, cases):
    """The sizes are those from which tiles are staged, prefetched and streamed."""
    for seed in range(cases):
        view = permuted(nbytes + seed, nbytes)
        check(view.view(view.dtype.newbyteorder()) if seed % 4 == 3 else view)
        if seed % 3 == 0 and view.dtype.kind == "u":
            check(view.view(view.dtype.newbyteorder()) if seed % 2 else view, "float32")


@pytest.mark.parametrize(("name", "channels"), [("uint8", 1), ("uint8", 3), ("uint32", 1), ("complex128", 1)])
@pytest.mark.parametrize(("start", "gap"), [(0, 0), (1, 0), (3, 5)])
def test_streamed_rows_fill_their_place_and_nothing_else(name, channels, start, gap):
    """Tiles write whole cache lines, wherever the destination's rows begin and end."""
    cell = np.dtype(name).itemsize * channels
    source = exact_block((2048, 4200 // cell, channels), name).transpose(1, 0, 2)
    rows, length = len(source), source[0].size
    block = bridge.empty(start + rows * (length + gap) + 64, name)
    block[...] = 7
    expected = block.copy()

    def place(flat):
        return flat[start:-64].reshape(rows, -1)[:, :length].reshape(source.shape)

    place(expected)[...] = source
    assert np.shares_memory(place(expected), expected)
    assert accelerator.copy(place(block), source, kernel_for(source.dtype, source.dtype, False), True, 3)
    assert block.tobytes() == expected.tobytes()


def test_a_value_out_of_range_in_a_staged_tile_is_reported():
    source = np.ones((1100, 1000), np.int64)
    kernel = kernel_for(source.dtype, np.dtype(np.int32), True)
    out = np.empty((1000, 1100), np.int32)
    assert accelerator.copy(out, source.T, kernel)
    source[-1, -1] = 2**31
    assert not accelerator.copy(out, source.T, kernel)


def test_every_cast_it_offers_is_numpys():
    offered = 0
    for before, after in itertools.product([*STANDARD, "bfloat16"], repeat=2):
        source, target = dtype_named(before), dtype_named(after)
        kernel = kernel_for(source, target, False)
        if kernel is None:
            continue
        offered += 1
        ordinary = np.random.default_rng(0).uniform(0, 127, 1003).astype(source)
        with np.errstate(all="ignore"):
            for values in (ordinary, random_bits((1003,), before), *random_bits((200, 1), before, seed=1)):
                out = np.empty(values.shape, target)
                if accelerator.copy(out, values, kernel):
                    assert out.tobytes() == values.astype(target).tobytes(), (before, after)
                else:
                    assert values is not ordinary
    assert offered > 120


@pytest.mark.parametrize("after", ["float16", "bfloat16"])
@pytest.mark.parametrize("before", ["int8", "uint8", "int16", "uint16"])
def test_every_short_integer_as_a_half(before, after):
    source, target = np.dtype(before), dtype_named(after)
    kernel = kernel_for(source, target, False)
    assert kernel is not None or not accelerator.vectors()
    values = np.arange(3 * 21847).astype(source).reshape(-1, 3).T
    with np.errstate(over="ignore"):
        assert bridge.to_numpy(values, dtype=target, order="C").tobytes() == values.astype(target).tobytes()


@pytest.mark.parametrize(("before", "after"), [("float16", "float32"), ("float32", "float16")])
def test_every_half_and_its_neighbours(before, after):
    """The hardware's casts, with ties, subnormals and NaNs. Only a signalling NaN is handed back, wherever it is."""
    kernel = kernel_for(np.dtype(before), np.dtype(after), False)
    if not accelerator.vectors():
        assert kernel is None
        return
    bits, quiet = np.arange(1 << 16, dtype=np.uint16), 1 << 9
    with np.errstate(all="ignore"):
        if before == "float32":
            steps = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF])
            bits, quiet = (bits.view(np.float16).astype(np.float32).view(np.uint32)[:, None] + steps).ravel(), 1 << 22
        values = bits.view(before)
        signals = np.isnan(values) & (bits & quiet == 0)
        expected = values[~signals].astype(after)
    out = np.empty_like(expected)
    assert accelerator.copy(out, values[~signals], kernel) and out.tobytes() == expected.tobytes()
    for position, value in zip(itertools.cycle(range(19)), values[signals]):
        row = np.ones(19, before)
        row[position] = value
        assert not accelerator.copy(np.empty(19, after), row, kernel)


@pytest.mark.parametrize("before", ["float64", "int32", "int64"])
def test_wide_numbers_are_rounded_to_a_half_only_once(before):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves + np.append(halves[1:], 65536)) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [2**24 + 1, 2**31 - 1]])
    extremes = [np.inf, 1e300, 1e-300, 5e-324] if before == "float64" else []
    values = np.concatenate([values, -values, extremes]).astype(before)
    assert kernel_for(values.dtype, np.dtype("float16"), False) is not None or not accelerator.vectors()
    with np.errstate(all="ignore"):
        assert bridge.to_numpy(values, dtype="float16").tobytes() == values.astype("float16").tobytes()


def test_it_uses_the_vectors_that_numpy_finds():
    features = (np._core if np.__version__ >= "2" else np.core)._multiarray_umath.__cpu_features__
    if platform.machine().lower() in ("aarch64", "arm64"):
        assert accelerator.vectors() == "NEON"
    else:
        assert accelerator.vectors() == ("AVX2" if features["AVX2"] and features["F16C"] else None)


def test_strides_beyond_32_bits():
    """A C long is too short for these on Windows. Pages that are never touched take no memory."""
    far = np.ndarray((2, 40, 50), np.uint8, np.zeros(2**32 + 4096, np.uint8), strides=(2**32 + 1, 100, 2))
    far[...] = random_bits(far.shape, "uint8")
    for axes in itertools.permutations(range(3)):
        check(far[::-1].transpose(axes))
    assert bridge.to_numpy(far, copy=True).strides == (2000, 50, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")
def test_no_read_outside_the_array():
    """Vector loads must stop at the array's ends, which here touch unreadable pages."""
    page = mmap.PAGESIZE
    run_python(f"""
        import ctypes, mmap, numpy as np, tensorbridge as bridge
        memory = np.frombuffer(mmap.mmap(-1, 14 * {page}), np.uint8)
        for guard in (0, 13):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard * {page}), {page}, 0) == 0
        for dtype in ("u1", "u2", "u4", "u8"):
            flat = memory[{page}:-{page}].view(dtype)
            pixels, planes = flat.reshape(-1, 3), flat.reshape(3, -1)
            for view in (flat[::-1], flat[1::2], flat[::-3], pixels[:, ::-1], pixels[::-1], pixels.T, planes.T,
                         flat.reshape(-1, 6).T, flat.reshape(6, -1).T, flat.reshape(8, -1, 4, 6).transpose(3, 1, 0, 2),
                         pixels[:, 1:], flat.reshape(48, -1).T, np.broadcast_to(flat[:, None], (flat.size, 3))):
                assert np.array_equal(bridge.to_numpy(view, copy=True, order="C"), view)
    """)


@pytest.mark.once
def test_more_than_2_to_the_31_elements():
    row = random_bits((65_537,), "uint8")
    source = np.lib.stride_tricks.as_strided(np.tile(row, 2), (32_771, row.size), (1, 1))
    assert source.size > 2**31
    result = bridge.to_numpy(source[:, ::-1], copy=True, order="C")
    for n in (0, 16_385, 32_767, 32_768, 32_770):
        assert np.array_equal(result[n], source[n, ::-1])
    transposed = bridge.to_numpy(result.T, order="C")
    for n in (0, 40_000, 65_536):
        assert np.array_equal(transposed[n], result[:, n])
    del result
    flat = transposed.reshape(-1)
    assert np.array_equal(bridge.to_numpy(flat[::-1], copy=True)[::-4099], flat[::4099])


def test_threads_respect_the_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    unlimited = accelerator.thread_limit()
    assert 1 <= unlimited <= os.cpu_count()
    for setting, limit in (("1", 1), ("1,4", 1), ("9" * 30, unlimited), ("-1", unlimited), ("many", unlimited)):
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert accelerator.thread_limit() == limit


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_respect_affinity(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64,2")
    cpus = os.sched_getaffinity(0)
    assert 1 <= accelerator.thread_limit() <= len(cpus)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert accelerator.thread_limit() == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize("ahead", [0, 1, 16, 31, 32])
@pytest.mark.parametrize("nbytes", [2047, 2048, 2111, 70_001, 1_000_003])
def test_dense_copies_at_any_relative_alignment(ahead, nbytes):
    source = exact_block((nbytes,), "uint8")
    block = np.zeros(nbytes + 8192, np.uint8)
    start = 64 + (source.ctypes.data + ahead - block.ctypes.data - 64) % 4096
    for threads in (1, 3):
        block[:] = 0
        out = block[start : start + nbytes]
        assert accelerator.copy(out, source, kernel_for(source.dtype, source.dtype, False), True, threads)
        assert np.array_equal(out, source)
        assert not block[:start].any() and not block[start + nbytes :].any()


@pytest.mark.parametrize("name", ["uint64", "complex128"])
@pytest.mark.parametrize("shape", [(), (1,), (256,), (257,), (2, 128), (3, 5, 17), (2, 7, 3, 5), (2, 3, 2, 5, 4)])
def test_few_wide_items_in_every_order(shape, name):
    block = exact_block(shape, name)
    for axes in itertools.permutations(range(len(shape))):
        check(block.transpose(axes))
        if axes:
            check(np.flip(block, axes[0]).transpose(axes), order="F")


@pytest.mark.parametrize("threads", [2, 5, 8, 11])
@pytest.mark.parametrize("rows", [17, 33, 100, 131, 1500])
def test_every_tile_is_copied_however_the_threads_divide_them(threads, rows):
    block = exact_block((rows, 257), "uint32")
    for source in (block, block.T, block[::-1]):
        out = np.zeros(source.shape, source.dtype)
        assert accelerator.copy(out, source, kernel_for(source.dtype, source.dtype, False), True, threads)
        assert np.array_equal(out, source)
