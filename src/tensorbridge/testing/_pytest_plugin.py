"""Fixtures for pytest. A framework is imported only when a test that asks for it runs."""

from __future__ import annotations

from typing import Any

import pytest

from ..backends import _registry
from ._awkward import KINDS, awkward_arrays


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorbridge").addoption(
        "--bridge-backends",
        metavar="NAMES",
        help="comma-separated backends for the bridge_backend fixture; one that is unusable fails, and is not skipped",
    )


def _required(config: pytest.Config) -> list[str]:
    return [name.strip() for name in (config.getoption("--bridge-backends") or "").split(",") if name.strip()]


def pytest_configure(config: pytest.Config) -> None:
    for name in _required(config):
        if not _registry.is_known(name):
            raise pytest.UsageError(
                f"--bridge-backends: unknown backend {name!r}. Use: {', '.join(_registry.names())}."
            )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    chosen = any("bridge_backend" in str(mark.args[:1]) for mark in metafunc.definition.iter_markers("parametrize"))
    if "bridge_backend" in metafunc.fixturenames and not chosen:
        names = _required(metafunc.config) or list(filter(_registry.is_installed, _registry.names()))
        metafunc.parametrize("bridge_backend", names, indirect=True)


@pytest.fixture
def bridge_backend(request: pytest.FixtureRequest) -> str:
    """The name of each installed backend in turn."""
    from ._conformance import why_unusable

    problem = why_unusable(request.param)
    if problem is not None:
        (pytest.fail if _required(request.config) else pytest.skip)(problem)
    return request.param


@pytest.fixture(params=KINDS)
def awkward_array(request: pytest.FixtureRequest) -> Any:
    """Each of `awkward_arrays()` in turn."""
    return awkward_arrays()[request.param]
