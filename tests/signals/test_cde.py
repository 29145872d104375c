"""`NeuralCDE`, against closed forms and torchcde."""

import math

import pytest
import torch
import torchcde

import odeflow
from odeflow.nn import NeuralCDE
from tests.signals import reference
from tests.support import TIGHT, close, double


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(**options):
    return NeuralCDE(2, 3, 2, width=5, **TIGHT | options).double()


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_a_linear_field_gives_the_exponential_of_the_increments(kind):
    times, values = reference.irregular(3, gaps=False)
    rates = double([0.5, -0.3, 0.2])
    model = NeuralCDE(2, 1, field=lambda z: z * rates, kind=kind, backend="eager", **TIGHT).double()
    path = torch.cat([times[..., None] - times[0, 0], values], 2)
    expected = model.initial(path[0]) * ((path - path[0]) @ rates).exp()[..., None]
    close(model(times, values, every_time=True), expected)


def test_outputs_and_gradients_are_torchcde_s():
    times, values = reference.irregular(4, own_times=False, gaps=False)
    model = layer(time=False)
    inputs = [values.requires_grad_(), *model.parameters()]
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(
        values.transpose(0, 1), times
    )
    options = {"adjoint": False, "options": {"jump_t": times[1:]}, **TIGHT}
    path = torchcde.CubicSpline(coefficients, times)
    z = torchcde.cdeint(
        path, lambda t, z: model.field(z).view(-1, 3, 2), model.initial(values[0]), times, **options
    )
    outputs = model(times, values, every_time=True), model.readout(z).transpose(0, 1)
    assert model.backend == "native"
    close(*outputs, 1e-5)
    for found, expected in zip(*(torch.autograd.grad(x.sin().sum(), inputs) for x in outputs), strict=True):
        close(found, expected, 1e-4)


def test_a_series_gives_the_same_alone_as_among_others():
    """The batch has gaps, a short series and a channel without a value; and then one grid for all."""
    times, values = reference.irregular(5)
    values[:, 1, 1] = math.nan
    model = layer(counts=True, rtol=1e-6, backend="eager")
    grid = times[~times.isnan()].unique()
    spread = values.new_full((len(grid), 3, 2), math.nan)
    alone = []
    with torch.no_grad():
        for sample in range(3):
            kept = ~times[:, sample].isnan()
            alone.append(model(times[kept, sample], values[kept, sample][:, None]))
            spread[torch.searchsorted(grid, times[kept, sample]), sample] = values[kept, sample]
        close(model(times, values), torch.cat(alone), 1e-4)
        close(model(grid, spread), torch.cat(alone), 1e-4)


def test_the_path_has_the_time_the_values_and_their_counts():
    nan = math.nan
    path = layer(counts=True).path([5, 6, 8, 9], [[[nan, nan]], [[1, nan]], [[2, 7]], [[nan, 8]]])
    close(path([6, 8, 9])[:, 0], [[0, 1, 7, 1, 0], [2, 2, 7, 2, 1], [3, 2, 8, 2, 2]])


def test_the_gradient_of_the_times():
    times, values = reference.irregular(6)
    model = layer(rtol=1e-10, atol=1e-12).requires_grad_(False)
    padding = times.isnan()
    inputs = times.nan_to_num(0).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda times: model(times.masked_fill(padding, math.nan), values, every_time=True),
        inputs,
        fast_mode=True,
    )


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        ([0, 1], torch.zeros(2, 3, 4), r"Give \(K, B, 2\)"),
        ([0, 1], torch.zeros(3, 2, 2), "batch first"),
        ([0], [[[0, 0], [math.nan, math.nan]]], "Sample 1 has no value"),
        ([[0, 1], [1, 0]], torch.zeros(2, 2, 2), "not sorted in sample 1"),
    ],
)
def test_bad_series_are_named(times, values, message):
    with pytest.raises(odeflow.InputError, match=message):
        layer()(times, values)


def test_a_held_path_and_a_field_of_the_wrong_size_are_refused():
    with pytest.raises(odeflow.InputError, match="slope"):
        layer(kind="hold")
    with pytest.raises(odeflow.InputError, match="3 by 3"):
        layer(field=lambda z: z)([0, 1], torch.zeros(2, 4, 2))
