"""What is particular to the graph backend; tests/conformance holds it to the same gradients as the others."""

import pytest
import torch
from torch import nn

import odeflow
from tests.support import close


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.conv, self.gain = nn.GroupNorm(1, 2), nn.Conv2d(3, 2, 3, padding=1), 1.0

    def forward(self, t, y):
        return self.gain * self.conv(torch.cat([t.expand_as(y[:, :1]), self.norm(y).tanh()], 1))


def assert_like_eager(field, y0, **options):
    results = []
    for backend in ("graph", "eager"):
        solution = odeflow.solve(field, y0, [0, 0.3, 1], backend=backend, **options)
        gradients = torch.autograd.grad(solution.ys.square().mean(), list(field.parameters()))
        results.append([solution.ys, *gradients, torch.tensor(float(solution.stats.nfe))])
        assert solution.backend == backend
    for ours, reference in zip(*results, strict=True):
        close(ours, reference, 1e-4)


def test_a_convolution_through_inductor():
    assert_like_eager(Convolutional(), torch.randn(3, 2, 4, 4), method="heun", rtol=1e-2, atol=1e-2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_s_attention_without_dropout_is_not_random():
    class Attending(nn.TransformerEncoderLayer):
        def forward(self, t, y):
            return super().forward(y)

    torch.manual_seed(0)
    field = Attending(8, 1, 8, dropout=0.0, activation="gelu", batch_first=True).cuda()
    assert_like_eager(field, torch.randn(3, 4, 8).cuda(), method="heun", step_size=0.1)


def test_no_change_gives_a_stale_result(monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    field, y0, options = Convolutional(), torch.randn(3, 2, 4, 4), {"method": "midpoint", "step_size": 0.25}
    assert_like_eager(field, y0, **options)
    field.conv.weight.data.mul_(2)
    field.conv.bias = nn.Parameter(torch.ones(2))
    assert_like_eager(field, y0, **options)
    field.gain = -0.5
    assert_like_eager(field, y0, **options)
    assert_like_eager(field, torch.randn(5, 2, 4, 4), **options)


@pytest.mark.parametrize(
    ("layer", "reason"), [(nn.Dropout(), "random"), (nn.BatchNorm1d(2), "tensor of its own")]
)
def test_fields_that_a_step_could_not_repeat_are_refused_untouched(layer, reason):
    with pytest.raises(odeflow.BackendError, match=reason):
        odeflow.solve(lambda t, y: layer(y), torch.randn(4, 2), [0, 1], step_size=0.5, backend="graph")
    assert getattr(layer, "num_batches_tracked", 0) == 0


def test_a_step_that_fails_to_compile_is_tried_once(monkeypatch):
    attempts = []

    def broken(graph, examples):
        attempts.append(1)
        raise FileNotFoundError("Python.h")

    monkeypatch.setattr("odeflow.backends.graph._compiler", lambda: broken)
    field, y0 = Convolutional(), torch.randn(3, 2, 4, 4)
    for _ in range(2):
        with pytest.raises(odeflow.BackendError, match=r"graph backend cannot.*torch.compile failed"):
            odeflow.solve(field, y0, [0, 0.5], backend="graph")
    assert len(attempts) == 1


def test_backprop_recomputes_nothing_and_has_second_derivatives(monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    k = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    options = {"backend": "graph", "gradient": "backprop", "rtol": 1e-8, "atol": 1e-10}
    solution = odeflow.solve(lambda t, y: -k * y * y, torch.ones(2).double(), [0, 1], **options)
    for _ in range(2):
        close(torch.autograd.grad(solution.ys[-1, 0], k, retain_graph=True)[0], -1 / 4)
    assert solution.stats.backward_nfe == 0
    (first,) = torch.autograd.grad(solution.ys[-1, 0], k, create_graph=True)
    close(torch.autograd.grad(first, k)[0], 1 / 4, 1e-5)


def test_a_method_beyond_a_tableau_is_refused_as_that():
    with pytest.raises(odeflow.BackendError, match="'dopri8' takes more than the explicit Tableau"):
        odeflow.solve(lambda t, y: -y, torch.ones(2), [0, 1], method="dopri8", backend="graph")
