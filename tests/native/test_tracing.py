"""What is refused and why, and that a cached trace never gives a stale result."""

import math

import pytest
import torch
from torch import nn

import odeflow
from odeflow.torch_private.capture import VARIANTS, Guarded
from tests.support import close, double

Y0 = torch.ones(4, 3, dtype=torch.float64)
CALLS = []


def end(field, y0=Y0, **options):
    return odeflow.solve(field, y0, [0, 1], **{"backend": "native", "rtol": 1e-9, **options}).ys[-1]


@pytest.fixture
def traces(monkeypatch):
    """Grows by one whenever Dynamo is asked to trace."""
    calls, trace = [], Guarded.trace
    monkeypatch.setattr(Guarded, "trace", lambda *args: (calls.append(1), trace(*args))[1])
    return calls


class Decay(nn.Module):
    def __init__(self, rate=1.0):
        super().__init__()
        self.rate, self.scale = rate, nn.Parameter(torch.ones(3, dtype=torch.float64), requires_grad=False)

    def forward(self, t, y):
        return -self.rate * self.scale * y


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent


def counting(t, y):
    CALLS.append(1)
    return -y


SCALE, INDEX, NORM = double(1.0, grad=True), torch.tensor([2, 0, 1]), nn.BatchNorm1d(3).double()
REFUSED = {
    r"mixes rows \(mean\)": lambda t, y: y.mean(0) - y,
    r"mixes rows \(flip\)": lambda t, y: y.flip(0),
    r"mixes rows \(roll\)": lambda t, y: y.roll(1, 0),
    r"mixes rows \(select\)": lambda t, y: y - y[0],
    r"mixes rows \(mm\)": lambda t, y: y @ y.T @ y,
    r"mixes rows \(by its": lambda t, y: y.T.reshape(4, 3),
    r"mixes rows \(cat\)": lambda t, y: torch.cat([y[:1] * 0, y[1:]]),
    "side effect": counting,
    "in place .mul_": lambda t, y: y.mul_(-1),
    "call eval": lambda t, y: NORM(y),
    "Python number": lambda t, y: -float(t) * y,
    "branches": lambda t, y: y if t > 0.5 else -y,
    "uses lgamma": lambda t, y: y.lgamma(),
    "indexes with a tensor": lambda t, y: y[:, INDEX],
    "custom autograd function": lambda t, y: Doubled.apply(y * SCALE),
    "complex": lambda t, y: (y * 1j).abs(),
}


@pytest.mark.parametrize(("reason", "field"), REFUSED.items())
def test_a_refusal_has_its_reason_and_is_remembered(reason, field, traces):
    with pytest.raises(odeflow.BackendError, match=reason):
        end(field)
    count = len(traces)
    solution = odeflow.solve(field, Y0, [0, 0.1], backend="auto", step_size=0.1)
    assert solution.backend == "eager"
    assert "the field" in solution.backend_reason
    assert len(traces) == count


def test_tracing_has_no_side_effects():
    CALLS.clear()
    norm, state = nn.BatchNorm1d(3).double(), torch.get_rng_state()
    for field in (counting, lambda t, y: norm(y), lambda t, y: nn.functional.dropout(y)):
        with pytest.raises(odeflow.BackendError, match=r"side effect|random"):
            end(field)
    assert not CALLS
    assert norm.num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("events", {"events": odeflow.Event(lambda t, y: y.sum())}),
        ("dense", {"dense": True}),
        ("explicit Tableau", {"method": "adams"}),
        ("one clock", {"per_sample": False}),
        ("tolerances", {"atol": double([1e-6, 1e-7, 1e-8])}),
        ("float32 or all float64", {"y0": Y0.cdouble()}),
    ],
)
def test_a_problem_that_has_no_kernel(reason, options):
    with pytest.raises(odeflow.BackendError, match=reason):
        end(Decay(), **options)


def test_a_wrong_output_gets_eagers_error():
    for _ in range(2):
        with pytest.raises(odeflow.InputError, match=r"shape \(4, 1\)"):
            end(lambda t, y: y[:, :1])


def test_changes_are_seen():
    field = Decay()
    close(end(field), math.exp(-1))
    field.scale.mul_(2)
    close(end(field), math.exp(-2))
    field.scale = nn.Parameter(double([1, 2, 3]), requires_grad=False)
    close(end(field), double([-1, -2, -3]).exp())
    field.rate = 0.3
    close(end(field), double([-0.3, -0.6, -0.9]).exp())
    field.register_forward_hook(lambda module, args, output: 2 * output)
    close(end(field), double([-0.6, -1.2, -1.8]).exp())
    close(end(Decay()), math.exp(-1))


def test_changes_that_dynamo_would_take_on_trust_are_seen():
    field = Decay()
    for _ in range(3):
        end(field)
    field.scale.data = double([2.0])
    close(end(field), math.exp(-2))
    field.forward = lambda t, y: -3 * y
    close(end(field), math.exp(-3))


def test_weights_that_become_tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()

    def field(t, y):
        return net(y)

    end(field)
    net[1].weight = net[0].weight
    close(
        *(torch.autograd.grad(end(field, backend=b).sum(), net[0].weight)[0] for b in ("native", "eager")),
        1e-5,
    )


def test_a_tensor_that_comes_to_need_a_gradient_gets_it():
    field = Decay()
    assert not end(field).requires_grad
    field.scale.requires_grad_()
    close(torch.autograd.grad(end(field).sum(), field.scale)[0], -4 * math.exp(-1))
    with torch.inference_mode():
        close(end(field, Y0.clone()), math.exp(-1))


def test_more_python_values_than_dynamo_would_keep():
    for count in range(VARIANTS + 3):
        rate = 0.11 + count / 7
        close(end(lambda t, y: -rate * y), math.exp(-rate))  # noqa: B023


def test_new_closures_and_instances_need_no_new_trace(traces):
    for rate in double([1, 2, 3]).unbind():
        module, rate = Decay(), rate.clone()
        close(end(lambda t, y: module(t, y) * rate), (-rate).exp())  # noqa: B023
    assert len(traces) == 1


def test_batch_sizes_share_a_trace_and_stay_right(traces):
    def field(t, y, rates):
        return -rates * y / len(y)

    for rows in (5, 7, 3, 1, 64, 2, 7):
        rates = torch.rand(rows, 1, dtype=torch.float64)
        close(end(field, torch.ones(rows, 3).double(), args=(rates,)), (-rates / rows).exp())
    assert len(traces) == 3  # the first size, all sizes, and a single row


def test_a_field_that_ignores_y_is_still_held_to_its_shape():
    def field(t, y):
        return Y0

    close(end(field), 2)
    with pytest.raises(odeflow.OdeflowError, match="shape"):
        end(field, torch.ones(9, 3).double())


def test_a_refusal_does_not_spread_to_other_fields_in_one_wrapper():
    def wrapped(inner):
        return lambda t, y: inner(t, y)

    with pytest.raises(odeflow.BackendError):
        end(wrapped(counting))
    close(end(wrapped(Decay())), math.exp(-1))
