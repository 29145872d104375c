import pytest
import torch

from odeflow.backends.native.runtime import kernel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compilations(monkeypatch):
    """The distinct sources for which a kernel is asked."""
    sources, load = set(), kernel.cpu_kernel
    monkeypatch.setattr(kernel, "cpu_kernel", lambda *given: (sources.add(given[0]), load(*given))[1])
    return sources
