"""dopri8, a tolerance for each entry, and kept activations in the kernel."""

import pytest
import torch
from torch import nn

import odeflow
from tests.native.compare import agree, randn, results
from tests.support import close, double


@pytest.mark.parametrize("per_sample", [False, True])
def test_dopri8_takes_eager_s_steps(per_sample):
    weight = randn(5, 5)
    t = double([0, 0.3, 1, 2], grad=True)
    options = {"method": "dopri8", "per_sample": per_sample}
    native, eager = agree(
        lambda t, y: (y @ weight).tanh() * t.cos(), randn(11, 5), t, [weight, t], 1e-8, **options
    )
    assert native.stats.accepted.equal(eager.stats.accepted)
    assert per_sample or native.stats.nfe == eager.stats.nfe


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint"])
def test_a_tolerance_for_each_entry_reaches_that_entry(gradient):
    rates = double([1.0, 8.0], grad=True)
    steps = []
    for rtol in (double([[1e-10, 1e-3]] * 3), double([1e-3, 1e-10])):
        options = {"rtol": rtol, "atol": 1e-12, "gradient": gradient}
        native, eager = agree(
            lambda t, y: 2 + (rates * t).cos() + 0 * y,
            randn(3, 2).detach() + 9,
            [0, 2],
            [rates],
            1e-4,
            **options,
        )
        assert native.stats.accepted == eager.stats.accepted
        steps.append(native.stats.accepted)
    assert steps[1] > 3 * steps[0]


@pytest.mark.parametrize(("rows", "per_sample"), [(1, False), (19, False), (19, True)])
def test_activations_are_kept_while_they_fit(rows, per_sample):
    net = nn.Sequential(
        nn.Linear(8, 160), nn.Tanh(), nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 8)
    ).double()
    y0 = randn(rows, 8)
    options = {"per_sample": per_sample, "stops": [1.5], "controller": odeflow.Controller(max_step=0.3)}
    runs = []
    for memory in (0, 60_000 * rows, 2**30):
        gradient = odeflow.Checkpoint(memory=memory)
        runs.append(
            results(
                lambda t, y: 3 * net(y),
                y0,
                [0, 1, 4],
                [y0, *net.parameters()],
                "native",
                gradient=gradient,
                **options,
            )
        )
    none, some, every = (solution.stats.backward_nfe for solution, _ in runs)
    assert none > some > every
    assert every <= per_sample  # A row with its own clock repeats the probe for its first step.
    for _, values in runs[1:]:
        for ours, theirs in zip(values, runs[0][1], strict=True):
            close(ours, theirs, 1e-12)


def test_two_solves_do_not_share_their_activations():
    net = nn.Sequential(
        nn.Linear(8, 160), nn.Tanh(), nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 8)
    ).double()

    def loss(y0):
        return odeflow.solve(lambda t, y: 3 * net(y), y0, [0, 1], stops=[0.5]).ys[-1].square().sum()

    starts = [randn(19, 8), randn(19, 8)]
    alone = [torch.autograd.grad(loss(y0), y0)[0] for y0 in starts]
    together = torch.autograd.grad(sum(map(loss, starts)), starts)
    assert all(map(torch.equal, alone, together))


def test_a_budget_must_be_a_number_of_bytes():
    with pytest.raises(odeflow.InputError, match="memory is -1"):
        odeflow.Checkpoint(memory=-1)
