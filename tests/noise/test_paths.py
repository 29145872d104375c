"""What a path depends on, and its law between the steps."""

import math

import numpy as np
import pytest
import torch

import odeflow
from tests.noise.support import METHODS, still, wiener
from tests.support import close, double


def covariance_of(w):
    samples = w.flatten(1)
    return samples @ samples.T / samples.shape[1]


@pytest.mark.parametrize(
    ("t", "options"),
    [
        ([0, 0.013, 0.25, 0.3, 0.31, 0.5, 0.97, 1.2], {"step_size": 0.5}),
        ([0, 0.1, 0.2, 0.4, 0.45, 0.8], {"step_size": 1.0, "stops": [0.15, 0.42, 0.43]}),
        ([3.3, 3.25, 3.0, 2.7, 2.65], {"step_size": 0.4, "stops": [2.68]}),
        ([0, 0.25, 0.3, 1], {"step_size": 1e9}),
        ([1.7e9, 1.7e9 + 0.125, 1.7e9 + 1], {"step_size": 0.3}),
    ],
    ids=["outputs", "stops", "backward", "a huge step", "timestamps"],
)
def test_outputs_between_steps_have_the_covariance_of_a_wiener_process(t, options):
    elapsed = (double(t) - t[0]).abs()[1:]
    scale = (elapsed * elapsed[:, None]).sqrt()
    found = covariance_of(wiener((2500, 8), t, **options)[1:])
    close(found / scale, torch.minimum(elapsed, elapsed[:, None]) / scale, 0.025)


def test_the_path_is_rough_far_below_the_step():
    changes = wiener((4, 4), np.linspace(0, 1, 3001), 1.0).diff(dim=0)
    assert changes.square().sum(0).mean() == pytest.approx(1, abs=0.03)
    assert abs((changes[1:] * changes[:-1]).mean()) * 3000 < 0.02


@pytest.mark.parametrize("method", ["euler", "sra1", "heun", "reversible_heun"])
def test_an_output_in_mid_step_has_the_variance_of_the_equation(method):
    """A straight line between the steps would have half of it, and 5/6 at the second time."""
    t = double([0, 0.01, 0.03])
    noise = odeflow.Noise(lambda t, y: 2 * torch.eye(4), "additive", seed=0)
    y0 = torch.zeros(10_000, 4)
    ys = odeflow.solve(lambda t, y: -y, y0, t, noise=noise, method=method, step_size=0.02).ys
    close(ys[1:].var((1, 2)) / (2 * (1 - (-2 * t[1:]).exp())), 1, 0.025)


def test_the_area_of_a_cut_step_has_its_own_law():
    """x = ∫ W dt has the variance t³/3, and the covariance t²/2 with W. SRA1 is exact for it."""
    noise = odeflow.Noise(lambda t, y: torch.eye(2, 1), "additive", seed=0)
    options = {"noise": noise, "step_size": 1.0, "stops": [0.4, 0.7]}
    end = odeflow.solve(lambda t, y: y.flip(1) * torch.arange(2), torch.zeros(100_000, 2), [0, 1], **options)
    close(end.ys[-1].T.cov(), [[1, 1 / 2], [1 / 2, 1 / 3]], 0.006)


def test_a_row_s_path_depends_on_neither_the_other_rows_nor_the_other_entries():
    t = [0, 0.33, 1]
    many = wiener((37, 9), t, 0.1)
    close(wiener((1, 9), t, 0.1), many[:, :1], 1e-14)
    close(wiener((5, 2), t, 0.1), many[:, :5, :2], 1e-14)
    close(wiener((37, 9), t, 0.1, per_sample=True), many, 1e-14)
    close(wiener((37, 3, 3), t, 0.1).flatten(2), many, 1e-14)
    close(wiener((37, 9), t, 0.1, dtype=torch.float32), many, 2e-5)


def test_a_row_with_its_own_times_is_as_it_would_be_if_all_had_them():
    t = double([[0, 0.35, 2], [0.21, 0.4, 1.5], [1, 0.4, 0.77]])
    t[:, 1] = double([0.35, 0.36, 0.36])
    stops = double([[0.13, math.nan, 1.23]])
    together = wiener((3, 2), t, 0.1, stops=stops)
    for row in range(3):
        close(together[:, row], wiener((3, 2), t[:, row], 0.1)[:, row], 1e-7)


def test_stops_and_outputs_leave_the_wiener_process_as_it_is():
    plain = wiener((6, 2), [0, 0.42, 1], 0.1)
    close(wiener((6, 2), [0, 0.42, 1], 0.1, stops=[0.05, 0.3, 0.41, 0.42, 0.43]), plain, 1e-14)
    close(wiener((6, 2), [0, 0.41, 0.42, 0.5, 1, 7], 0.1)[[0, 2, 4]], plain, 1e-14)


def test_outputs_do_not_change_the_steps():
    noise = odeflow.Noise(lambda t, y: y.cos(), seed=0)
    few, many = (
        odeflow.solve(lambda t, y: -y, torch.ones(4, 2), t, noise=noise, step_size=0.1)
        for t in (torch.tensor([0.0, 1]), torch.linspace(0, 1, 37))
    )
    assert few.ys[-1].equal(many.ys[-1])
    assert few.stats.accepted == many.stats.accepted == 10


def test_a_solve_goes_on_from_another_or_back_over_it_along_the_same_path():
    whole = wiener((6, 2), [-0.5, 0.3, 0.57, 1], 0.1)
    close(wiener((6, 2), [0.3, 0.57, 1], 0.1), whole[1:] - whole[1], 1e-7)
    close(wiener((6, 2), [1, 0.57, 0.3, -0.5], 0.1), whole.flip(0) - whole[-1], 1e-7)


@pytest.mark.parametrize(
    ("first", "second"), [(([0, 0.03], 0.1), ([0.03, 0.06], 0.1)), (([0, 1], 0.1), ([1, 2], 0.2))]
)
def test_pieces_on_other_grids_are_unrelated(first, second):
    ends = torch.stack([wiener((1000, 8), *piece)[-1].flatten() for piece in (first, second)])
    assert abs(torch.corrcoef(ends)[0, 1]) < 0.04


def test_without_a_seed_each_solve_draws_one_from_torch():
    def end(seed=None):
        return wiener((3, 2), [0, 1], 0.5, seed)[-1]

    torch.manual_seed(5)
    first, second = end(), end()
    torch.manual_seed(5)
    end(seed=0)
    assert end().equal(first) and not second.equal(first)


def test_each_kind_has_its_processes():
    t, y0 = [0, 0.33, 1], torch.zeros(5, 3, dtype=torch.float64)
    w, matrix = wiener((5, 6), t, 0.1), torch.randn(3, 6).double()

    def path(kind, value, y0=y0):
        noise = odeflow.Noise(lambda t, y: value, kind, seed=0)
        return odeflow.solve(still, y0, t, noise=noise, step_size=0.1).ys

    close(path("diagonal", matrix[:, 0]), w[..., :3] * matrix[:, 0], 1e-12)
    close(path("scalar", matrix[:, 0]), w[..., :1] * matrix[:, 0], 1e-12)
    close(path("scalar", 2, y0[:, 0]), 2 * w[..., 0], 1e-12)
    for kind in ("general", "additive"):
        close(path(kind, matrix.expand(5, 3, 6)), w @ matrix.T, 1e-12)
        close(path(kind, matrix), w @ matrix.T, 1e-12)
        close(path(kind, matrix, y0[0]), w[:, 0] @ matrix.T, 1e-12)


def test_the_members_of_a_state_share_a_row_s_processes():
    t, y0 = [0, 0.33, 1], {"x": torch.zeros(5, 2).double(), "v": torch.zeros(5).cdouble()}
    w = wiener((5, 3), t, 0.1)

    def path(kind, value):
        noise = odeflow.Noise(lambda t, y: value, kind, seed=0)
        drift = {name: torch.zeros_like(member) for name, member in y0.items()}
        return odeflow.solve(lambda t, y: drift, y0, t, noise=noise, step_size=0.1).ys

    diagonal = path("diagonal", {"v": torch.tensor(1j), "x": 2})
    close(diagonal["x"], 2 * w[..., :2], 1e-12)
    close(diagonal["v"], 1j * w[..., 2], 1e-12)
    general = path("general", {"x": 0, "v": torch.ones(5, 3)})
    close(general["x"], 0, 0)
    close(general["v"].real, w.sum(2), 1e-12)


@pytest.mark.parametrize("cost", [lambda t, y: y.sum(1) * 0 + t, lambda t, y: t], ids=["by row", "one"])
def test_a_running_cost_has_no_noise_and_leaves_the_path(cost):
    noise = odeflow.Noise(lambda t, y: 1.0, calculus="stratonovich", seed=0)
    y0 = torch.zeros(5, 2).double()
    solution = odeflow.solve(still, y0, [0, 0.33, 1], noise=noise, step_size=0.1, running_cost=cost)
    close(solution.ys, wiener((5, 2), [0, 0.33, 1], 0.1), 1e-12)
    close(solution.cost, 0.5, 1e-12)


@pytest.mark.parametrize(("method", "calculus"), METHODS)
def test_jumps_and_pulses_shorter_than_a_step_are_met(method, calculus):
    """The signal is read by both terms, and is zero but for a thirtieth of a step."""
    pulse = odeflow.Signal([0, 0.42, 0.43], [0.0, 50, 0], "hold")
    noise = odeflow.Noise(lambda t, y: pulse(t), calculus=calculus, seed=0)
    options = {"jumps": odeflow.Jumps([0.77], double([[3.0]])), "method": method, "step_size": 0.3}
    y0 = torch.zeros(4, 1).double()
    ys = odeflow.solve(lambda t, y: pulse(t).expand_as(y), y0, [0, 0.7, 0.77, 1], noise=noise, **options).ys
    kick = 0.5 + 50 * wiener((4, 1), [0, 0.42, 0.43], 0.3).diff(dim=0)[1]
    close(ys[1:], torch.stack([kick, kick + 3, kick + 3]), 1e-9)


@pytest.mark.parametrize("delay", [None, 0.1])
def test_a_signal_that_only_the_diffusion_reads_is_landed_on(delay):
    pulse = odeflow.Signal([0, 0.42, 0.43], [0.0, 1, 0], "hold")
    noise = odeflow.Noise(lambda t, y: pulse(t if delay is None else t - delay), seed=0)
    ys = odeflow.solve(still, torch.zeros(4, 1).double(), [0, 1], noise=noise, step_size=0.3).ys
    start = 0.42 + (delay or 0)
    close(ys[-1], wiener((4, 1), [0, start, start + 0.01], 0.3).diff(dim=0)[1], 1e-6)


def test_a_row_that_fails_leaves_the_others_their_paths():
    noise = odeflow.Noise(lambda t, y: 0.1 * y, seed=0)
    options = {"noise": noise, "step_size": 0.05, "per_sample": True, "on_failure": "status"}
    calm, failing = (
        odeflow.solve(lambda t, y: y**3, double([[0.1], [first], [0.2]]), [0, 1], **options)
        for first in (0, 9)
    )
    assert failing.status.tolist() == [0, odeflow.Status.NOT_FINITE, 0]
    close(failing.ys[:, ::2], calm.ys[:, ::2], 0)
