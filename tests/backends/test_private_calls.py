"""A framework that has dropped a private call of which we make use still converts."""

import pytest
from oracle import BACKENDS, run_python


@pytest.mark.skipif("torch" not in BACKENDS, reason="needs torch")
def test_torch():
    run_python("""
        import numpy as np, torch

        def missing(*_):
            raise AttributeError

        del torch._is_functional_tensor, torch._C._get_tracing_state, torch._C._set_tracing_state
        torch.Tensor._is_zerotensor = type("Missing", (), {"__get__": missing})()
        import tensorbridge as bridge
        from tensorbridge.backends import Device, _registry

        x = torch.tensor([1 + 2j])
        assert bridge.explain(x, "numpy").shares and bridge.to_numpy(x.conj()) == 1 - 2j
        made, _ = _registry.get("torch").allocator(np.dtype("float32"), Device("cpu"))((2, 3), (4, 8))
        assert made.stride() == (1, 2)
    """)


@pytest.mark.skipif("tensorflow" not in BACKENDS, reason="needs TensorFlow")
def test_tensorflow():
    run_python("""
        import tensorflow as tf

        del tf.__internal__.EagerTensor
        import tensorbridge as bridge

        x = tf.constant([1.0, 2.0])
        assert bridge.explain(x, "numpy").shares and bridge.to_numpy(x).tolist() == [1, 2]
    """)
