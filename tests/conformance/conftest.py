"""Every test here runs on every backend, and with every gradient strategy."""

import functools

import pytest

import odeflow
from tests.support import DEVICE, TIGHT

GRADIENTS = {
    "backprop": "backprop",
    "checkpoint": "checkpoint",
    "few states": odeflow.Checkpoint(states=3, memory=0),
    "adjoint": "adjoint",
    "seminorm": odeflow.Adjoint(seminorm=True),
    "interpolated": odeflow.Adjoint(interpolated=True),
}


@pytest.fixture(params=["eager", "native", "graph"])
def backend(request):
    if request.param != "eager" and DEVICE not in ("cpu", "cuda"):
        pytest.skip("the compiled backends run on the CPU and on CUDA")
    return request.param


@pytest.fixture(params=GRADIENTS.values(), ids=GRADIENTS)
def gradient(request):
    return request.param


@pytest.fixture
def solve(backend, gradient):
    if backend == "graph" and isinstance(gradient, odeflow.Adjoint):
        pytest.skip("the adjoint's options reach only its backward solve, which is then the eager backend's")
    if backend == "graph" and isinstance(gradient, odeflow.Checkpoint):
        pytest.skip("a long solve in few states has a test of its own, and each trace takes long")
    return functools.partial(odeflow.solve, backend=backend, gradient=gradient, **TIGHT)


@pytest.fixture(autouse=True)
def quick_graphs(monkeypatch):
    """The same graphs, without Inductor's minutes of code generation; tests/graph covers that."""
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
