"""With every private call failing its self-check, the public routes give the same results."""

from oracle import BACKENDS, needs, run_python


@needs("torch", "jax", "tensorflow")
def test_the_public_routes_conform():
    run_python(f"""
        import itertools, numpy as np, oracle, pytest, tensorbridge as bridge
        from tensorbridge.backends._jax import _buffers
        from tensorbridge.backends._tensorflow import _backend as _tensorflow
        from tensorbridge.backends._torch import _tensors
        for module, name in [
            (_buffers, "private_put"), (_tensors, "exchange"),
            (_tensorflow, "_direct_import"), (_tensorflow, "_direct_view"),
        ]:
            assert callable(getattr(module, name))
            setattr(module, name, lambda: None)
        for name in {BACKENDS}:
            bridge.testing.check_backend(name)
        for source, target in 2 * list(itertools.permutations({BACKENDS}, 2)):
            x = oracle.make(source, np.ones(4, np.float32))
            assert oracle.address(bridge.convert(x, target, copy=False)) == oracle.address(x)
        for _ in range(2):
            tensor = oracle.torch.ones(4)
            bridge.to_numpy(tensor, copy=True), bridge.to_jax(tensor)
            tensor.resize_(100)
        if "mxnet" in {BACKENDS}:
            from tensorbridge.backends import _mxnet
            _mxnet._can_ask_engine = lambda: False
            bridge._sources._readers._by_type.clear(), oracle.forget()
            with bridge.policy(sync="raise"):
                with pytest.raises(bridge.HostSyncError):
                    bridge.to_numpy(oracle.pending("mxnet"))
                finished = bridge.wait(oracle.pending("mxnet"))
                assert all(bridge.to_numpy(finished) == 3 for _ in range(2000))
    """)


@needs("torch")
def test_a_torch_without_its_private_queries():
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


@needs("tensorflow")
def test_a_tensorflow_that_does_not_name_its_eager_type():
    run_python("""
        import tensorflow as tf

        del tf.__internal__.EagerTensor
        import tensorbridge as bridge

        x = tf.constant([1.0, 2.0])
        assert bridge.explain(x, "numpy").shares and bridge.to_numpy(x).tolist() == [1, 2]
    """)
