"""The drop-in, beside torchsde on the same path."""

import inspect

import pytest
import torch
import torchsde

import odeflow
import odeflow.torchsde as dropin
from tests.noise.support import Equation, wiener, with_gradients
from tests.support import close, double

DT = 1 / 8
TS = double([0, 0.25, 0.375, 1])


class Sde(Equation):
    def __init__(self, noise_type, sde_type="ito"):
        super().__init__(noise_type)
        self.noise_type, self.sde_type = noise_type, sde_type
        self.processes = {"diagonal": 3, "scalar": 1}.get(noise_type, 6)

    def f(self, t, y):
        return self(t, y)

    def g(self, t, y):
        g = self.diffusion(t, y)
        return {"diagonal": g.exp(), "scalar": g[..., None]}.get(self.noise_type, g)

    def h(self, t, y):
        return -y * self.matrix[:, 0]


class Given(torchsde.BaseBrownian):
    """The path that the drop-in draws after that seed of torch's."""

    levy_area_approximation = "none"
    shape = dtype = device = None

    def __init__(self, shape, seed):
        torch.manual_seed(seed)
        self.shape, self.path = shape, wiener(shape, torch.arange(9) * DT, DT, None)

    def __call__(self, start, end):
        return self.path[round(float(end) / DT)] - self.path[round(float(start) / DT)]

    def __repr__(self):
        return "Given"


def beside_torchsde(sde, function=dropin.sdeint, options=None, **given):
    y0 = torch.randn(5, 3).double().requires_grad_()
    extra = given.get("logqp", False) and sde.noise_type == "diagonal"
    theirs = torchsde.sdeint(sde, y0, TS, Given((5, sde.processes + extra), 1), dt=DT, **given)
    torch.manual_seed(1)
    ours = function(sde, y0, TS, dt=DT, options=options, **given)
    results = (
        with_gradients(x if given.get("logqp") else [x], [y0, *sde.parameters()]) for x in (ours, theirs)
    )
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        close(actual, expected, 1e-9)


@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "additive", "general"])
@pytest.mark.parametrize("method", ["euler", "heun", "midpoint", "euler_heun", "reversible_heun"])
def test_the_same_steps_and_gradients(method, noise_type):
    beside_torchsde(Sde(noise_type, "ito" if method == "euler" else "stratonovich"), method=method)


@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "additive", "general"])
def test_logqp(noise_type):
    beside_torchsde(Sde(noise_type), dropin.sdeint_adjoint, method="euler", logqp=True)


def test_logqp_in_a_kernel():
    beside_torchsde(Sde("diagonal"), options={"backend": "native"}, method="euler", logqp=True)


def test_names():
    beside_torchsde(Sde("diagonal"), method="euler", logqp=True, names={"drift": "h", "prior_drift": "f"})


@pytest.mark.parametrize("name", ["f_and_g", "both"])
def test_one_method_for_both_terms(name):
    inner = Sde("general")
    sde = dropin.SDEIto("general")
    sde.inner, sde.processes = inner, 6
    setattr(sde, name, lambda t, y: (inner.f(t, y), inner.g(t, y)))
    beside_torchsde(sde, method="euler", names={"drift_and_diffusion": name} if name == "both" else None)


@pytest.mark.parametrize(
    ("method", "noise_type"), [(None, "diagonal"), (None, "scalar"), ("srk", "additive")]
)
def test_the_other_methods_converge_to_the_same_law(method, noise_type):
    class Plain:
        sde_type = "ito"

        def f(self, t, y):
            return -y

        def g(self, t, y):
            g = torch.ones_like(y) if noise_type == "additive" else y
            return g if noise_type == "diagonal" else g[..., None]

    Plain.noise_type = noise_type
    end = dropin.sdeint(Plain(), torch.ones(20_000, 1), [0, 0.5], method=method, dt=torch.tensor(0.02))[-1]
    decayed = double(-1.0).exp()
    close(end.mean(), decayed.sqrt(), 0.01)
    close(end.square().mean(), (1 + decayed) / 2 if noise_type == "additive" else decayed.sqrt(), 0.02)


@pytest.mark.parametrize("name", ["sdeint", "sdeint_adjoint"])
def test_the_arguments_and_their_defaults_are_torchsde_s(name):
    ours, theirs = (
        list(inspect.signature(getattr(x, name)).parameters.values())[:-1] for x in (dropin, torchsde)
    )
    assert [(x.name, x.default) for x in ours] == [(x.name, x.default) for x in theirs]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bm": torchsde.BrownianInterval(0, 1, (5, 3))}, "support bm.*manual_seed"),
        ({"adaptive": True}, "support adaptive"),
        ({"adjoint_adaptive": True}, "support adjoint_adaptive"),
        ({"extra": True}, "support extra"),
        ({"extra_solver_state": ()}, "support extra_solver_state"),
        ({"method": "srk"}, "Use 'milstein'"),
        ({"method": "log_ode"}, "Use 'milstein'"),
        ({"options": {"trapezoidal_approx": True}}, "trapezoidal_approx"),
        ({"names": {"drift_and_diffusion_prod": "f"}}, "drift_and_diffusion_prod"),
        ({"names": {"diffusion": "sigma"}}, "no method sigma"),
        ({"step_size": 0.1}, "no argument step_size"),
        ({"ts": [0, 1, 1]}, "strictly increasing"),
        ({"ts": TS.clone().requires_grad_()}, "Detach ts"),
        ({"y0": torch.ones(3)}, "batch, channels"),
        ({"sde": Equation("diagonal")}, "no attribute noise_type"),
        ({"sde": Sde("diagonal", "Ito")}, "sde_type 'Ito'"),
    ],
)
def test_what_is_not_supported_is_an_error(given, message):
    with pytest.raises(odeflow.InputError, match=message):
        dropin.sdeint_adjoint(**{"sde": Sde("diagonal"), "y0": torch.ones(5, 3).double(), "ts": TS} | given)


def test_the_brownian_motions_are_explained():
    with pytest.raises(AttributeError, match="manual_seed"):
        _ = odeflow.torchsde.BrownianInterval
