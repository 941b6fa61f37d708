"""A torch function inside a compiled JAX program, without a detour through the host."""

import gpu
import numpy as np
import pytest
from gpu import address, read, require, upload
from oracle import jax

import tensorbridge as bridge

X = np.arange(4, dtype="float32")


def copier(seen, **options):
    @bridge.accepts("torch", device="cuda", grad=True, result_shapes=lambda x: x, **options)
    def copy(x):
        seen.append(x.data_ptr())
        return x.clone()

    def both(x):
        y, pullback = jax.vjp(copy, x)
        return y, pullback(x)[0]

    return both


class Buffer:
    """What XLA lends to a callback."""

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": None}


@pytest.mark.parametrize("shares", [False, True])
def test_the_callbacks_work_on_lent_buffers(shares):
    """Called as the program would, but on a stream of our choosing."""
    from tensorbridge._core._autodiff import Spec

    require("torch", "cupy", "jax")
    seen, x = [], upload("cupy", X)
    both = copier(seen, **({"copy": False, "writable": False} if shares else {}))
    assert jax.jit(both).lower(X).as_text().count("xla_buffer_python_gpu_callback") == 2
    program, stream = jax.make_jaxpr(both)(X).jaxpr, gpu.cupy.cuda.Stream(non_blocking=True)
    arrays = {program.invars[0]: x}
    gpu.finish_everything()
    for equation in program.eqns:
        specs = [Spec(y.aval.shape, y.aval.dtype) for y in equation.outvars]
        arrays.update(zip(equation.outvars, [gpu.cupy.empty(*spec) for spec in specs], strict=True))
        operands, outputs = ([Buffer(arrays[each]) for each in side] for side in (equation.invars, equation.outvars))
        equation.params["operation"].run_on_gpu(operands, outputs, specs, stream.ptr)
    stream.synchronize()
    np.testing.assert_array_equal([read(arrays[y]) for y in program.outvars], [X, X])
    assert [each == address(x) for each in seen] == [shares]


def test_a_compiled_program_lends_its_buffers():
    require("torch", "jax")
    seen, x = [], upload("jax", X)
    found = jax.jit(copier(seen, copy=False, writable=False))(x)
    np.testing.assert_array_equal([read(y) for y in found], [X, X])
    assert seen == [address(x)]
