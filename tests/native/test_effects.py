"""A compiled solve leaves the field as its own calls would have; or the field runs eagerly, untouched."""

import collections
import contextlib
import itertools
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from tests.native.compare import randn
from tests.support import close

Y0 = torch.linspace(0.1, 1, 12).double().view(4, 3)
T = torch.tensor([0.0, 1.0]).double()
CALLS = 0


class Counting(nn.Module):
    everywhere = 0

    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.ones(3).double())
        self.nfe = 0
        self.register_buffer("buffer", torch.tensor(0))

    def forward(self, t, y):
        self.nfe += 1
        self.buffer += 2
        return -self.k * y


class CountingElsewhere(Counting):
    def __init__(self):
        super().__init__()
        self.log, self.box, self.stats = collections.Counter(), [0], types.SimpleNamespace(calls=0.0)

    def forward(self, t, y):
        global CALLS
        CALLS += 1
        Counting.everywhere += 1
        self.log["calls"] += 1
        self.box[0] += 1
        self.stats.calls = self.stats.calls + 1
        return super().forward(t, y)


@pytest.mark.parametrize("gradient", ["checkpoint", "backprop", "adjoint"])
def test_a_counter_ends_at_the_true_count(gradient):
    field = Counting()
    for _ in range(2):
        field.nfe, field.buffer = 0, torch.tensor(0)
        solution = odeflow.solve(field, Y0, T, gradient=gradient)
        assert (solution.backend, field.nfe, field.buffer) == ("native", solution.stats.nfe, 2 * field.nfe)
        solution.ys.sum().backward()
        assert field.nfe - solution.stats.nfe == solution.stats.backward_nfe * (gradient != "backprop")


def test_counters_of_every_kind():
    field, calls, before = CountingElsewhere(), 0, (CALLS, Counting.everywhere)

    def wrapped(t, y):
        nonlocal calls
        calls += 1
        return field(t, y)

    nfe = sum(odeflow.solve(wrapped, Y0, T, backend="native").stats.nfe for _ in range(2))
    counts = calls, CALLS - before[0], Counting.everywhere - before[1], field.log["calls"], field.box[0]
    assert {*counts, field.stats.calls, field.nfe} == {nfe}


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(3).double())
        self.layers = nn.ModuleList([nn.Linear(3, 3).double()])
        self.log = {}

    def forward(self, t, y):
        self.k = self.raw.sigmoid()
        for layer in self.layers:
            layer.t = t
        self.log["time"], self.log["h"] = float(t), self.layers[0](y)
        return self.log["h"] * self.layers[0].t - self.k * y


@pytest.mark.parametrize("options", [{}, {"method": "midpoint", "step_size": 0.25}])
def test_kept_values_are_those_of_the_last_call(options):
    field, kept = Keeping(), []
    for backend in ("native", "native", "eager"):
        odeflow.solve(field, Y0, T, backend=backend, **options)
        assert type(field.log["time"]) is float
        kept.append([field.k, field.layers[0].t, torch.tensor(field.log["time"]), field.log["h"]])
    for ours, theirs in zip(kept[1], kept[2], strict=True):
        close(ours, theirs, 1e-10)


@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_under_plain_autograd_they_have_their_gradient(method):
    field, gradients = Keeping(), []
    for backend in ("auto", "eager"):
        ys = dropin.odeint(field, Y0, torch.linspace(0, 1, 4), method=method, options={"backend": backend})
        gradients.append(torch.autograd.grad(ys.sum() + field.k.sum() + field.log["h"].sum(), field.raw)[0])
    close(*gradients, 1e-10)


def test_noise_that_the_first_call_draws():
    class Noisy(nn.Module):
        def forward(self, t, y):
            if self.noise is None:
                self.noise = torch.randn_like(y) + torch.randint(0, 2, y.shape).to(y)
            return self.noise - y

    field, results = Noisy(), []
    for backend, seed in itertools.product(("native", "eager"), (1, 2)):
        field.noise = None
        torch.manual_seed(seed)
        results.append((odeflow.solve(field, Y0, T, backend=backend).ys, field.noise, torch.rand(())))
    torch.testing.assert_close(results[:2], results[2:])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norms", [nn.utils, nn.utils.parametrizations])
def test_weight_and_spectral_norm(norms):
    layers = nn.Sequential(
        norms.weight_norm(nn.Linear(3, 8)), nn.Tanh(), norms.spectral_norm(nn.Linear(8, 3))
    )
    layers, results = layers.double(), []
    for backend in ("native", "eager"):
        ys = odeflow.solve(lambda t, y: layers(y), Y0, T, backend=backend, rtol=1e-9, atol=1e-9).ys
        results.append([ys, *torch.autograd.grad(ys.sum(), list(layers.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-4)


class Stateful:
    """Each method is a field whose calls no kernel could stand in for."""

    def __init__(self):
        self.times, self.recent, self.array = [], collections.deque(maxlen=3), np.zeros(2)
        self.n, self.k, self.last, self.latest, self.is_dosed = 0, 1.0, None, 0.0, False
        self.ticks, self.random, self.norm = itertools.count(), random.Random(0), nn.BatchNorm1d(3).double()
        self.scale, self.total = torch.ones(()), torch.zeros(())

    def appends(self, t, y):
        self.times.append(float(t))
        return -y

    def keeps_the_latest(self, t, y):
        self.recent.append(t.item())
        return -y

    def counts_in_an_array(self, t, y):
        self.array[0] += 1
        return -y

    def reads_its_count(self, t, y):
        self.n += 1
        return -y if self.n < 6 else y

    def reads_its_tensor_count(self, t, y):
        self.total += 1
        return -y / self.total

    def decays(self, t, y):
        self.k *= 0.9
        return -self.k * y

    def decays_in_place(self, t, y):
        return -self.scale.mul_(0.9) * y

    def decays_a_tensor(self, t, y):
        self.scale = self.scale * 0.9
        return -self.scale * y

    def remembers_y(self, t, y):
        slope = -y if self.last is None else -self.last
        self.last = y
        return slope

    def remembers_t(self, t, y):
        gap, self.latest = t - self.latest, float(t)
        return gap * y

    def doses_once(self, t, y):
        if t > 0.5 and not self.is_dosed:
            self.is_dosed = True
            return 10 + 0 * y
        return -y

    def iterates(self, t, y):
        next(self.ticks)
        return -y

    def draws(self, t, y):
        return nn.functional.dropout(y)

    def draws_in_python(self, t, y):
        return self.random.random() * y

    def draws_in_numpy(self, t, y):
        return y + torch.from_numpy(np.random.randn(3))  # noqa: NPY002

    def normalises(self, t, y):
        return self.norm(y)

    def prints(self, t, y):
        print("called")
        return -y

    def logs(self, t, y):
        logging.getLogger("field").warning("called")
        return -y

    def state(self):
        numbers = [self.n, self.k, self.latest, self.is_dosed, next(self.ticks), self.random.random()]
        tensors = [
            self.scale,
            self.total,
            self.norm.running_mean,
            self.norm.num_batches_tracked,
            torch.rand(()),
        ]
        return [*numbers, *self.times, *self.recent, *self.array, *(x.tolist() for x in tensors)]


@pytest.mark.parametrize("name", [name for name in vars(Stateful) if name[0] != "_" and name != "state"])
def test_a_field_with_a_state_runs_as_on_eager(name, capsys, caplog):
    results = []
    for backend in ("auto", "eager"):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        owner = Stateful()
        caplog.clear()
        with torch.no_grad():
            options = {"method": "heun", "step_size": 0.2, "backend": backend}
            solutions = [odeflow.solve(getattr(owner, name), Y0, T, **options) for _ in range(2)]
        results.append(
            [[x.ys.tolist() for x in solutions], owner.state(), capsys.readouterr(), len(caplog.records)]
        )
        assert solutions[0].backend == "eager"
        assert backend == "eager" or f"{__file__}:" in solutions[0].backend_reason
    assert results[0] == results[1]


def test_an_error_of_the_field_is_its_own():
    def field(t, y):
        with contextlib.suppress(Exception):
            y.numpy()
        return {}["missing"]

    with pytest.raises(KeyError, match="missing"):
        odeflow.solve(field, randn(2, 2), T)
