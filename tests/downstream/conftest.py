import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """The models are tiny, and other suites share the machine."""
    import torch

    torch.set_num_threads(1)
