"""What cannot be solved with noise says so, and names what can."""

import re

import pytest
import torch

import odeflow
from odeflow.methods.registry import method_for_noise
from tests.noise.support import still
from tests.support import decay

Y0 = torch.ones(4, 3)


def solve(diffusion=lambda t, y: y, kind="diagonal", y0=Y0, t=(0, 1), drift=decay, **options):
    return odeflow.solve(drift, y0, t, noise=odeflow.Noise(diffusion, kind), **{"step_size": 0.5} | options)


@pytest.mark.parametrize(
    ("kind", "calculus", "default"),
    [
        ("diagonal", "ito", "milstein"),
        ("scalar", "ito", "milstein"),
        ("general", "ito", "euler"),
        ("additive", "ito", "sra1"),
        ("additive", "stratonovich", "sra1"),
        ("diagonal", "stratonovich", "heun"),
        ("general", "stratonovich", "heun"),
    ],
)
def test_the_default_suits_the_noise(kind, calculus, default):
    assert method_for_noise(None, odeflow.Noise(still, kind, calculus)).name == default


@pytest.mark.parametrize(
    ("method", "kind", "calculus"),
    [
        ("heun", "diagonal", "ito"),
        ("reversible_heun", "general", "ito"),
        ("euler", "scalar", "stratonovich"),
        ("milstein", "general", "ito"),
        ("sra1", "diagonal", "stratonovich"),
        ("tsit5", "additive", "ito"),
        (odeflow.Tableau([[0]], [1]), "diagonal", "ito"),
    ],
)
def test_a_method_that_does_not_suit_names_those_that_do(method, kind, calculus):
    matrix = torch.ones(2) if kind in ("general", "additive") else None
    noise = odeflow.Noise(lambda t, y: Y0 if matrix is None else Y0[..., None] * matrix, kind, calculus)
    with pytest.raises(odeflow.InputError, match=f"{kind} noise .*{calculus}") as caught:
        odeflow.solve(decay, Y0, [0, 1], noise=noise, method=method, step_size=0.5)
    named = re.findall(r"'(\w+)'", str(caught.value).partition("Use")[2])
    assert named and method not in named
    for other in named:
        odeflow.solve(decay, Y0, [0, 1], noise=noise, method=other, step_size=0.5)


LEARNED = torch.tensor([0.0, 0.6], requires_grad=True)

REFUSED = {
    "Give a step_size": lambda: solve(step_size=None),
    "Pass noise=": lambda: odeflow.solve(decay, Y0, [0, 1], method="milstein", step_size=0.5),
    "Wrap the diffusion": lambda: odeflow.solve(decay, Y0, [0, 1], noise=still, step_size=0.5),
    "The diffusion is a float": lambda: odeflow.Noise(0.1),
    "Unknown kind": lambda: odeflow.Noise(still, "full"),
    "Unknown calculus": lambda: odeflow.Noise(still, calculus="Itô"),
    "seed is 0.5": lambda: odeflow.Noise(still, seed=0.5),
    'use kind="general"': lambda: solve(lambda t, y: y[..., None]),
    "use expand_as": lambda: solve(lambda t, y: y[:, :1]),
    "is a NoneType": lambda: solve(lambda t, y: None),
    "is complex": lambda: solve(lambda t, y: 1j * y),
    'per entry, use kind="diagonal"': lambda: solve(kind="general"),
    "is a float. For additive": lambda: solve(lambda t, y: 0.1, "additive"),
    "last dimension of m": lambda: solve(lambda t, y: torch.ones(3, 3), "additive", torch.ones(3, 3)),
    "not additive": lambda: solve(lambda t, y: y[..., None], "additive", 0 * Y0),
    r"shape \(1, n\)": lambda: solve(kind="scalar", y0=Y0[0], drift=lambda t, y: y.roll(1)),
    "Events do not work": lambda: solve(events=odeflow.Event(lambda t, y: y.sum())),
    "dense=True does not work": lambda: solve(dense=True),
    "mass does not work": lambda: solve(mass=torch.eye(3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_input_error_names_its_cause(message):
    with pytest.raises(odeflow.InputError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    "options",
    [
        {"t": LEARNED},
        {"stops": LEARNED},
        {"jumps": odeflow.Jumps(LEARNED, torch.ones(2, 3))},
        {"diffusion": lambda t, y: odeflow.Signal(LEARNED, [0.0, 1], "hold")(t)},
    ],
    ids=["t", "stops", "jumps", "a held signal"],
)
def test_times_have_no_gradient(options):
    with pytest.raises(odeflow.GradientError, match="Detach"):
        solve(**options)
    with torch.no_grad():
        solve(**options)


@pytest.mark.parametrize(("reader", "read"), [(0, 2), (3, 1), (0, 4), (4, 3)])
def test_scalar_noise_on_a_1d_state_sees_any_entry_that_reads_another(reader, read):
    coupling = torch.eye(5)
    coupling[reader, read] = 1
    with pytest.raises(odeflow.InputError, match="act on each other"):
        solve(kind="scalar", y0=torch.ones(5), drift=lambda t, y: coupling @ y)


def test_times_have_no_tangent():
    with pytest.raises(odeflow.GradientError, match="Detach"):
        torch.func.jvp(lambda t: solve(t=t).ys, (LEARNED.detach(),), (torch.ones(2),))


def test_vmap_cannot_give_its_members_their_own_noise():
    with pytest.raises(odeflow.InputError, match="rows of one solve"):
        torch.func.vmap(lambda y0: solve(y0=y0).ys, randomness="different")(Y0)


def test_the_graph_backend_says_which_take_noise():
    with pytest.raises(odeflow.BackendError, match="native or the eager"):
        solve(backend="graph")


def test_a_diffusion_that_only_seems_to_read_y_is_additive():
    assert solve(lambda t, y: 0 * y[..., None] + 1, "additive").ys.isfinite().all()


def test_a_batch_without_rows():
    assert solve(y0=torch.ones(0, 3)).ys.shape == (2, 0, 3)
