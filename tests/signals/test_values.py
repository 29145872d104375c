"""A signal by itself: its values, its shapes and what it refuses."""

import copy
import math

import numpy as np
import pytest
import torch
import torchcde
from torch import nn

import odeflow
from odeflow import Signal
from tests.signals import reference
from tests.support import close

NAN = math.nan
kinds = pytest.mark.parametrize("kind", ["hold", "linear", "cubic"])


@kinds
@pytest.mark.parametrize("own_times", [False, True])
def test_each_channel_goes_through_its_own_values(kind, own_times):
    times, values = reference.irregular(1, own_times=own_times)
    u = Signal(times, values, kind)
    for t in [-1, 0.04, *np.linspace(0.1, 3, 12)]:
        close(torch.stack([u(t), u.derivative(t)], 2), reference.at(times, values, kind, t), 1e-12)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_values_and_gradients_are_torchcde_s(kind):
    times, values = reference.irregular(2, own_times=False, gaps=kind == "linear")
    inputs = times.requires_grad_(), values.requires_grad_()
    if kind == "linear":
        path = torchcde.LinearInterpolation(
            torchcde.linear_interpolation_coeffs(values.transpose(0, 1), times), times
        )
    else:
        coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(
            values.transpose(0, 1), times
        )
        path = torchcde.CubicSpline(coefficients, times)
    t = torch.linspace(0.05, times[-1].item() - 0.01, 30, dtype=torch.float64)
    u = Signal(times, values, kind)
    ours = torch.stack([u(t), u.derivative(t)])
    theirs = torch.stack([path.evaluate(t), path.derivative(t)]).transpose(1, 2)
    close(ours, theirs, 1e-12)
    for found, expected in zip(
        *(torch.autograd.grad(x.sin().sum(), inputs) for x in (ours, theirs)), strict=True
    ):
        close(found, expected, 1e-10)


def test_the_ends_belong_to_the_signal_and_it_rests_beyond_them():
    u = Signal([1, 2, 4], [0.0, 3.0, 4.0])
    t = [-math.inf, 0, 1, 2, 4, 5, math.inf]
    close(u(t)[:, 0], [0, 0, 0, 3, 4, 4, 4])
    close(u.derivative(t)[:, 0], [0, 0, 3, 0.5, 0.5, 0, 0])
    close(Signal([1, 2, 4], [0.0, 3.0, 4.0], "hold")(t)[:, 0], [0, 0, 0, 3, 4, 4, 4])
    close(Signal([1], [2.0], "cubic")(t), 2)


@pytest.mark.parametrize(
    ("times", "values", "t", "result"),
    [
        ((5,), (5,), (), (1,)),
        ((5,), (5, 2), (), (2,)),
        ((5,), (5, 2), (3, 1), (3, 2)),
        ((5,), (5, 2), (7,), (7, 2)),
        ((5,), (5, 3, 2), (), (3, 2)),
        ((5, 3), (5, 2), (), (3, 2)),
        ((5, 3), (5, 3, 2), (3, 1, 1), (3, 2)),
        ((5, 3), (5, 3, 2), (3,), (3, 3, 2)),
        ((5, 3), (5, 3, 2), (7, 3), (7, 3, 2)),
    ],
)
def test_shapes(times, values, t, result):
    u = Signal(torch.ones(times).cumsum(0), torch.zeros(values), "cubic")
    assert u(torch.ones(t)).shape == u.derivative(torch.ones(t)).shape == result


@pytest.mark.parametrize("padding", [NAN, 1.0])
def test_a_short_column_is_padded_with_nan_or_with_its_last_time(padding):
    u = Signal([[0, 0], [1, 1], [2, padding]], [[[0], [0]], [[1], [5]], [[4], [NAN]]])
    close(u(1.5), [[2.5], [5]])
    solution = odeflow.solve(lambda t, y: u(t), torch.zeros(2, 1), [0, 2], backend="eager")
    close(solution.ys[-1], [[3], [7.5]])


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        ([0, 2, 1], [0, 0, 0], r"not sorted: times\[2\] = 1 follows 2"),
        ([[0, 0], [1, 2], [2, 1]], [0, 0, 0], r"not sorted in sample 1: times\[2, 1\]"),
        ([[0, 0], [1, 1], [2, 0]], [[[0], [0]], [[0], [0]], [[0], [NAN]]], "not sorted in sample 1"),
        ([[0, 0], [1, 0], [2, 1]], [0, 0, 0], r"repeated in sample 1: times\[1, 1\] = 0"),
        ([[0, 0], [1, 1], [2, 1]], [0, 0, 0], r"repeated in sample 1: times\[2, 1\] = 1"),
        ([0, 1, 1], [[[0], [0]]] * 3, r"repeated: times\[2\]"),
        (torch.tensor([1e9, 1e9 + 1]), [0, 0], "use float64"),
        ([[0, 0], [1, NAN], [2, 1]], [0, 0, 0], "nan in sample 1"),
        ([[0, NAN], [1, NAN]], [0, 0], "nan in sample 1"),
        ([0, math.inf], [0, 0], "time is inf"),
        ([0, 1], [[[0, 0], [0, NAN]]] * 2, "no value in channel 1 of sample 1"),
        ([0, 1], [[0, NAN]] * 2, "no value in channel 1: "),
        ([0, 1], [[[0], [0]], [[0], [math.inf]]], "infinite in row 1 of channel 0 of sample 1"),
        (torch.arange(5), torch.zeros(3, 5, 2), "5 times, but 3 rows.*batch first"),
        (torch.ones(5, 3).cumsum(0), torch.zeros(5, 2, 1), "sample 2 has no values"),
        (torch.arange(5), torch.zeros(5, 1, 1, 1), r"values as \(K, C\)"),
        ([], [], "at least one"),
        ([0, 1], [1j, 0], "real"),
        ([0, 1], [[0], [0, 1]], "not an array of numbers"),
    ],
)
def test_bad_data_are_named(times, values, message):
    with pytest.raises(odeflow.InputError, match=message):
        Signal(times, values)


def test_a_bad_kind_or_time_is_named():
    with pytest.raises(odeflow.InputError, match="hold, linear, cubic"):
        Signal([0], [0], "spline")
    with pytest.raises(odeflow.InputError, match=r"3 samples was called at times of shape \(2, 1\)"):
        Signal([0], torch.zeros(1, 3, 1))(torch.zeros(2, 1))


def test_it_is_a_module_whose_state_is_its_parameters():
    model = nn.ModuleDict({"u": Signal(torch.arange(3.0), nn.Parameter(torch.arange(3.0)))})
    assert list(model.state_dict()) == ["u.values"]
    value = copy.deepcopy(model).double()["u"](0.5)
    assert value.dtype == torch.float64 and value.item() == 0.5
    assert Signal(np.arange(3), np.arange(3.0))(0.5).dtype == torch.float32
