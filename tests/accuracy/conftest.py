"""The default call, by every route: is its answer that of the ODE?"""

import pytest
import torch

import odeflow
import odeflow.torchdiffeq as dropin


def _solve(**options):
    return lambda field, y0, t: odeflow.solve(field, y0, t, **options).ys


def _odeint(field, y0, t):
    return dropin.odeint(field, y0, torch.tensor(t, dtype=y0.dtype), options={"backend": "eager"})


ROUTES = {
    "eager": _solve(backend="eager"),
    "native": _solve(backend="native"),
    "adjoint": _solve(backend="eager", gradient="adjoint"),
    "drop-in": _odeint,
}


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def route(request):
    """`route(field, y0, t)` gives the outputs."""
    return request.param


@pytest.fixture(params=["eager", "native"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def quick_graphs(monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
