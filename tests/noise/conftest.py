import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_eager(monkeypatch):
    """A test that wants a kernel names the native backend, since each takes a second or two to build."""
    monkeypatch.setenv("ODEFLOW_COMPILE", "0")
    torch.manual_seed(0)
