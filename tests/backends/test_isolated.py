"""Starts the tests in tests/isolated, each in an interpreter set up for it."""

import pytest
from oracle import jax, needs, run_isolated


@needs("jax", "torch")
def test_jax_on_several_devices():
    run_isolated("sharding.py", XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


@needs("jax")
def test_jax_under_a_current_mesh():
    if not hasattr(jax, "set_mesh"):
        pytest.skip("this JAX has no set_mesh")
    run_isolated("current_mesh.py", XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


@needs("torch")
def test_a_torch_device_that_is_not_cuda():
    run_isolated("torch_devices.py")


@pytest.mark.once
@needs("torch", "transformers")
def test_watching_and_predicting_against_a_device():
    run_isolated("stalls.py")


@needs("tensorflow")
def test_tensorflow_on_several_devices():
    run_isolated("tensorflow_devices.py")
