import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import odeflow
from odeflow.workflows.plots import panels, png


@pytest.fixture
def ax():
    return Figure().subplots()


def rotation(t, y):
    return torch.stack([-y[..., 1], y[..., 0]], -1)


def van_der_pol(t, y):
    return torch.stack([y[..., 1], 5 * (1 - y[..., 0] ** 2) * y[..., 1] - y[..., 0]], -1)


@pytest.mark.parametrize("y0", [torch.tensor([1.0, 0.0]), torch.tensor([[1.0, 0.0], [0.0, 2.0]])])
def test_a_phase_portrait_has_the_paths_and_the_field(ax, y0):
    assert odeflow.plots.trajectories(rotation, y0, [0, 3], ax=ax) is ax
    for line, start in zip(ax.lines, y0.reshape(-1, 2), strict=True):
        np.testing.assert_allclose(np.hypot(*line.get_data()), start.norm().item(), rtol=1e-4)
    (arrows,) = ax.collections
    np.testing.assert_allclose([arrows.U, arrows.V], [-arrows.Y, arrows.X], atol=1e-6)


def test_one_dimension_is_drawn_against_time_with_per_sample_args(ax):
    field, rates = lambda t, y, rate: rate * t.expand(len(y), 1) + 0 * y, torch.ones(3, 1)
    odeflow.plots.trajectories(field, torch.zeros(3, 4), [0, 2], dims=[3], args=(rates,), ax=ax)
    t, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, t**2 / 2, atol=1e-5)
    np.testing.assert_allclose(ax.collections[0].V / ax.collections[0].U, ax.collections[0].X, atol=1e-6)


@pytest.mark.parametrize(
    ("y0", "options", "cause"),
    [
        ((torch.ones(2),), {}, "real tensor"),
        (torch.ones(2, 2), {"dims": (0, 2)}, "from 0 to 1"),
        (torch.ones(2, 2), {"dims": (1, -1)}, "different"),
        (torch.ones(2, 2), {"colors": ["r"]}, "1 colors for 2 paths"),
    ],
)
def test_what_cannot_be_drawn_is_named(ax, y0, options, cause):
    with pytest.raises(odeflow.InputError, match=cause):
        odeflow.plots.trajectories(rotation, y0, [0, 1], ax=ax, **options)


@pytest.mark.parametrize(("options", "sample"), [({}, 0), ({"per_sample": True}, 1), ({"stops": [4.0]}, 0)])
def test_steps_are_those_of_the_solve(ax, options, sample):
    y0 = torch.tensor([[2.0, 0.0], [0.1, 3.0]])
    stats = odeflow.solve(van_der_pol, y0, [0, 10], **options).stats
    accepted, rejected = odeflow.plots.steps(van_der_pol, y0, [0, 10], sample=sample, ax=ax, **options).lines
    starts, sizes = accepted.get_data()
    assert len(sizes) == stats.accepted[sample] and len(rejected.get_xdata()) == stats.rejected[sample] > 0
    np.testing.assert_allclose(starts + sizes, [*starts[1:], 10])


def test_a_failed_solve_is_drawn_as_far_as_it_came(ax):
    odeflow.plots.steps(lambda t, y: y**2, torch.ones(1), [0, 2], ax=ax)
    assert "STEP_UNDERFLOW" in ax.get_title() and ax.lines[0].get_xdata()[-1] == pytest.approx(1, abs=1e-3)
    with pytest.raises(odeflow.InputError, match="per_sample=True"):
        odeflow.plots.steps(rotation, torch.ones(3, 2), [0, 1], sample=2, ax=ax)


def test_nfe_follows_training(ax):
    history = []
    for end in (1, 20):
        solution = odeflow.solve(rotation, torch.ones(2, requires_grad=True), [0, end])
        history.append(solution.stats)
        solution.ys.sum().backward()
    forward, backward = odeflow.plots.nfe(history, ax=ax).lines
    assert list(forward.get_ydata()) == [stats.nfe for stats in history]
    assert list(backward.get_ydata()) == [stats.backward_nfe for stats in history]
    with pytest.raises(odeflow.InputError, match="list of stats"):
        odeflow.plots.nfe([3, 4], ax=ax)


def test_the_commands_log_axes_have_plain_labels():
    with panels(1, 1) as (figure, axes):
        axes[0, 0].semilogy([1, 100])
        png(figure)
    assert {"1", "10", "100"} <= {label.get_text() for label in axes[0, 0].get_yticklabels()}
