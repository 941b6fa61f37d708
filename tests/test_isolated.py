"""Starts the tests in tests/isolated, each in an interpreter set up for it."""

from oracle import needs, run_isolated


@needs("jax", "torch")
def test_jax_on_several_devices():
    run_isolated("sharding.py", XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


@needs("cupy", "torch")
def test_streams_on_a_simulated_cuda_runtime():
    run_isolated("streams.py", CUDA_VISIBLE_DEVICES="")
