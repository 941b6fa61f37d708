"""With every private call failing its self-check, the public routes give the same results."""

from oracle import BACKENDS, needs, run_python


@needs("torch", "jax", "tensorflow")
def test_the_public_routes_conform():
    run_python(f"""
        import itertools, numpy as np, oracle, pytest, tensorbridge as bridge
        from tensorbridge.backends import _jax, _jax_memory, _tensorflow, _torch
        _jax.private_put = _jax_memory.private_put = lambda: None
        _torch._exchange = _tensorflow._direct_import = _tensorflow._direct_view = lambda: None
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
            with bridge.policy(sync="raise"):
                with pytest.raises(bridge.HostSyncError):
                    bridge.to_numpy(oracle.pending("mxnet"))
                finished = bridge.wait(oracle.pending("mxnet"))
                assert all(bridge.to_numpy(finished) == 3 for _ in range(2000))
    """)
