import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """The models are tiny, and other suites share the machine."""
    import torch

    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """This environment has every library that its tests need, so a skip is a failure."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a downstream test may not skip: {report.longrepr[-1]}"
    return report
