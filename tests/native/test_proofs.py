"""A warm solve skips the call of a field that is proved pure, and still sees every change to it."""

import abc
import collections
import dataclasses
import functools
import gc
import math
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.backends.native.compiler.rewrites import simplifier
from odeflow.field.tracing import shortcuts, trace
from odeflow.field.tracing.calls import Caller
from odeflow.field.tracing.recent import Recent
from odeflow.problem.pose import pose
from odeflow.problem.tree import leaves_of
from tests.native.compare import agree
from tests.support import close

Y0 = torch.linspace(0.1, 1, 12).double().view(4, 3)
T = torch.tensor([0.25, 1.0]).double()
STEPS = {"method": "euler", "step_size": 0.125}
HERE = sys.modules[__name__]
GAIN = 1.5
TABLE = {"gain": 0.5}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Grows by one with each watched call. No proof is known at the start."""
    seen = []
    observe = Caller.observe
    monkeypatch.setattr(Caller, "observe", lambda *args: (seen.append(1), observe(*args))[1])
    monkeypatch.setattr(shortcuts, "_BY_SETTING", Recent(256))
    return seen


def traced(field, y0=Y0, args=(), **options):
    """What a kernel would be made of. It needs no compiler, so that many fields can be tried."""
    with trace.Trace(pose(field, y0, T, args, **options), simplifier) as found:
        return found


def is_skipped(calls, field, *args, **options):
    for _ in range(3):
        calls.clear()
        traced(field, *args, **options)
    return not calls


def assert_current(field, y0=Y0, args=()):
    """The trace gives the field's own values and gradients."""
    found = traced(field, y0, args)
    actual = leaves_of(found.pure(T[0], y0, *found.inputs))
    expected = leaves_of(field(T[0], y0, *args))
    torch.testing.assert_close(actual, expected)
    assert actual[0].requires_grad == expected[0].requires_grad
    tracked = [tensor for tensor in found.inputs if tensor.requires_grad]
    assert len(set(found.inputs)) == len(found.inputs)
    if expected[0].requires_grad:
        pulled = [
            torch.autograd.grad(x[0].sum(), tracked, materialize_grads=True) for x in (actual, expected)
        ]
        torch.testing.assert_close(*pulled)


def linear(inputs=3, outputs=3, **options):
    return nn.Linear(inputs, outputs, dtype=torch.float64, **options)


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def helper(x, factor=2.0, *, shift=0.25):
    return factor * x + shift


Rates = collections.namedtuple("Rates", "birth death")


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 0.75


class Base(nn.Module):
    offset = 0.125

    def forward(self, t, y):
        return y + self.offset


class Model(Base):
    """Reads something in nearly every way that there is."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(linear(4, 5), nn.Softplus(), nn.Dropout(0.5).eval(), linear(5, 3))
        self.layers = nn.ModuleList([linear(), linear(), linear(bias=False)])
        self.heads = nn.ModuleDict({"a": linear(), "b": linear()})
        self.weight = nn.Parameter(vector(1, 2, 3))
        self.register_buffer("shift", vector(0.1, 0.2, 0.3))
        self.plain = vector(3, 1, 2)
        self.activation = torch.tanh
        self.head = "a"
        self.rate = 0.5
        self.power = 2
        self.extra = None
        self.scales = [1.0, 2.0]
        self.options = {"first": 1.0, "second": 2.0}
        self.config = types.SimpleNamespace(gain=1.25)
        self.slotted = Slotted()
        self.rates = Rates(0.5, 0.25)
        self.curried = functools.partial(helper, factor=3.0)

    @property
    def doubled(self):
        return 2 * self.rate

    @staticmethod
    def squash(x):
        return x.sin()

    def forward(self, t, y):
        y = super().forward(t, y)
        x = self.net(torch.cat([y, torch.sin(t).expand(len(y), 1)], dim=-1))
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        x = self.heads[self.head](self.layers[-1](x))
        for scale in self.scales:
            x = x * scale + 1
        for at, value in enumerate(self.options.values()):
            x = x + at * value
        x = x * self.weight + self.shift + self.plain
        x = x if self.extra is None else x + self.extra
        x = x if self.training else -x
        x = x * getattr(self, "late", 1.0) * self.config.gain * self.slotted.gain * self.rates.death
        x = helper(self.squash(x)) + self.curried(y) + F.leaky_relu(-y) + abs(y)
        return self.doubled * GAIN * TABLE["gain"] * math.sqrt(2) * x**self.power


class Other(Model):
    def forward(self, t, y):
        return -y


class OtherBase(nn.Module):
    def forward(self, t, y):
        return 2 * y


def assign(path, value):
    def change(model, patch):
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, model), name, value)

    return change


def patched(owner, name, value):
    return lambda model, patch: patch.setattr(owner, name, value, raising=False)


def hooked_everywhere(register, hook):
    def change(model, patch):
        model.handle = register(hook)

    return change


def tripling(self, name):
    found = object.__getattribute__(self, name)
    return 3 * found if name == "rate" else found


CHANGES = {
    "number": assign("rate", 0.75),
    "number's type": assign("power", 2.0),
    "integer": assign("power", 3),
    "number to tensor": assign("rate", torch.tensor(0.75).double().requires_grad_()),
    "text": assign("head", "b"),
    "none": assign("extra", 1.0),
    "new attribute": assign("late", 2.0),
    "new parameter": assign("late", nn.Parameter(vector(1, 2, 4))),
    "class attribute": patched(Base, "offset", 0.5),
    "attribute of a subclass": patched(Model, "offset", 0.5),
    "attribute of the instance": assign("offset", 0.5),
    "property over an attribute": patched(Model, "rate", property(lambda self: 2.0)),
    "property over a parameter": patched(Model, "weight", property(lambda self: 2.0)),
    "property": patched(Model, "doubled", property(lambda self: 3.0)),
    "static method": patched(Model, "squash", staticmethod(torch.cos)),
    "namespace": assign("config.gain", 2.0),
    "slot": assign("slotted.gain", 2.0),
    "named tuple": assign("rates", Rates(0.5, 1.0)),
    "global": patched(HERE, "GAIN", 2.5),
    "global function": patched(HERE, "helper", lambda x: x),
    "global over a builtin": patched(HERE, "abs", torch.neg),
    "global's entry": lambda model, patch: patch.setitem(TABLE, "gain", 2.0),
    "code": patched(helper, "__code__", (lambda x, factor=0, *, shift=0: factor - x).__code__),
    "default": patched(helper, "__defaults__", (5.0,)),
    "keyword default": lambda model, patch: patch.setitem(helper.__kwdefaults__, "shift", 5.0),
    "partial": lambda model, patch: model.curried.keywords.update(shift=1.0),
    "list's member": lambda model, patch: model.scales.__setitem__(0, 3.0),
    "list's length": lambda model, patch: model.scales.append(3.0),
    "list's order": lambda model, patch: model.scales.reverse(),
    "dict's entry": lambda model, patch: model.options.update(second=5.0),
    "dict's size": lambda model, patch: model.options.update(third=5.0),
    "dict's order": assign("options", {"second": 2.0, "first": 1.0}),
    "training": assign("training", False),
    "a child's setting": assign("net.1.beta", 3.0),
    "activation": assign("activation", torch.sigmoid),
    "activation to a module": assign("activation", nn.ELU()),
    "child": lambda model, patch: model.net.__setitem__(1, nn.Tanh()),
    "child of one kind": lambda model, patch: model.layers.__setitem__(0, linear()),
    "one child twice": lambda model, patch: model.layers.__setitem__(0, model.layers[1]),
    "more children": lambda model, patch: model.net.append(nn.Tanh()),
    "more in a list": lambda model, patch: model.layers.insert(0, linear()),
    "fewer in a list": lambda model, patch: model.layers.pop(0),
    "child in a dict": lambda model, patch: model.heads.update({"a": linear()}),
    "parameter": assign("weight", nn.Parameter(vector(4, 5, 6))),
    "parameter's shape": assign("weight.data", vector(4)),
    "parameter's data": assign("weight.data", vector(4, 5, 6)),
    "tied weights": lambda model, patch: setattr(model.layers[0], "weight", model.layers[1].weight),
    "no bias": assign("net.0.bias", None),
    "a bias": assign("layers.2.bias", nn.Parameter(vector(1, 1, 1))),
    "frozen": lambda model, patch: model.requires_grad_(False),
    "learned": lambda model, patch: model.plain.requires_grad_(),
    "buffer": assign("shift", vector(1, 1, 1)),
    "buffer's type": assign("shift", torch.ones(3, dtype=torch.int64)),
    "buffer's values": lambda model, patch: model.shift.add_(1),
    "tensor": assign("plain", vector(1, 1, 1).expand(4, 3)),
    "hook": lambda model, patch: model.net[0].register_forward_hook(lambda _, args, x: 2 * x),
    "pre-hook": lambda model, patch: model.net.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "global hook": hooked_everywhere(
        nn.modules.module.register_module_forward_hook, lambda _, args, x: 2 * x
    ),
    "weight norm": lambda model, patch: nn.utils.parametrizations.weight_norm(model.layers[0]),
    "parametrization": lambda model, patch: nn.utils.parametrize.register_parametrization(
        model, "weight", nn.Softplus()
    ),
    "forward of the instance": assign("net.1.forward", torch.cos),
    "forward of the class": patched(Model, "forward", Other.forward),
    "forward of the base": patched(Base, "forward", OtherBase.forward),
    "forward of PyTorch's": patched(nn.Softplus, "forward", lambda self, x: x),
    "call": patched(nn.Softplus, "__call__", lambda self, x: x),
    "iteration": patched(nn.ModuleList, "__iter__", lambda self: iter([])),
    "class": assign("__class__", Other),
    "getattr": patched(
        Model, "__getattr__", lambda self, name: 2.0 if name == "late" else nn.Module.__getattr__(self, name)
    ),
    "getattribute": patched(Model, "__getattribute__", tripling),
    "torch function": patched(torch, "sin", torch.cos),
    "functional": patched(F, "linear", lambda x, weight, bias: x @ weight.T),
    "functional's default": patched(F.leaky_relu, "__defaults__", (0.5, False)),
    "math": patched(math, "sqrt", math.exp),
    "tensor's method": patched(torch.Tensor, "sin", lambda x: x.cos()),
    "tensor's operator": patched(torch.Tensor, "__abs__", lambda x: -x),
    "tensor's power": patched(torch.Tensor, "__pow__", lambda x, power: x),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, calls, monkeypatch):
    model = Model()
    assert is_skipped(calls, model)
    try:
        CHANGES[name](model, monkeypatch)
        for _ in range(5):  # The changed field gets a proof of its own.
            assert_current(model)
    finally:
        if name == "global hook":
            model.handle.remove()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.net[2].train(),
        lambda model: model.net.register_full_backward_hook(lambda *_: None),
        lambda model: model.net.register_forward_hook(lambda *_: print("called")),
        lambda model: setattr(model, "activation", lambda x: x * random.random()),
        lambda model: delattr(model, "rate"),
        lambda model: model.heads.pop("a"),
        lambda model: model.float(),
        lambda model: setattr(model.weight, "data", vector(1, 2)),
    ],
)
def test_a_change_that_no_kernel_can_follow_is_refused(change, calls):
    model = Model()
    assert is_skipped(calls, model)
    change(model)
    with pytest.raises(odeflow.BackendError):
        traced(model)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 3, padding=1)
        self.norms = nn.Sequential(nn.GroupNorm(1, 2), nn.BatchNorm1d(2).eval(), nn.LayerNorm(3), nn.GELU())
        self.gains = nn.ParameterList([torch.ones(3), torch.ones(3)])

    def forward(self, t, y):
        x = self.norms[3](self.norms(self.conv(y.unsqueeze(1))))
        return x.mean(1) * self.gains[0] + sum(gain * y for gain in self.gains)


def lorenz(t, state):
    x, y, z = state.unbind(-1)
    return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)


def assigning(t, y):
    slope = torch.zeros_like(y)
    slope[:, 0] = y[..., 1]
    slope[:, 1:] -= y[:, :2] ** 2
    slope[1:3] = 1 - slope[1:3]
    return slope


def pythonic(t, y):
    first, *rest = y.shape
    parts = {f"part{at}": y[:, at] for at in range(rest[0])}
    columns = []
    for name, part in zip(reversed(list(parts)), parts.values(), strict=True):
        if name in ("part0", "part1") and not 1 < first < 3:
            columns.append(part * t)
            continue
        columns += [-part]

    def scaled(x, by=first):
        return x / (by or 1)

    while len(columns) > 3:
        columns = columns[1:]
    options = {"dim": 1}
    return scaled(torch.stack(tuple(map(scaled, columns)), **options)) if isinstance(y, torch.Tensor) else y


MATRIX = torch.eye(3).double().roll(1, 0)
INDEX = torch.tensor([2, 0, 1])
PROVED = {
    "layers": Convolution().double(),
    "method": Model().forward,
    "lorenz": lorenz,
    "assigning": assigning,
    "pythonic": pythonic,
    "matrix": lambda t, y: torch.einsum("ij,bj->bi", MATRIX, y) @ MATRIX.T,
    "data": lambda t, y: y * torch.tensor([1.0, GAIN, 3.0], dtype=y.dtype, device=y.device),
    "lookup": lambda t, y: y[:, INDEX],
    "extremes": lambda t, y: y.max(1, keepdim=True).values - y.min(1, keepdim=True)[0] * y,
    "comprehension": lambda t, y: torch.cat([y[:, at : at + 1] * t for at in (2, 1, 0)], 1),
    "where": lambda t, y: torch.where(~(y > 0.5) & (t < 1), y, -y).view(y.size(0), -1) * np.pi,
}


@pytest.mark.parametrize("name", PROVED)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_ordinary_field_is_not_called(name, mode, calls):
    with mode():
        assert is_skipped(calls, PROVED[name])
        assert_current(PROVED[name])


def test_new_closures_instances_and_args_pass_with_their_own_tensors(calls):
    def made():
        net = linear()
        rate = torch.rand(3).double().requires_grad_()
        return lambda t, y, gain, more: rate * net(y) * gain + more["shift"]

    for solve in range(5):
        calls.clear()
        assert_current(made(), args=(torch.rand(3).double(), {"shift": torch.rand(3).double()}))
        assert bool(calls) == (solve < 2)


def test_cells_and_args_are_seen(calls):
    rate = 1.0

    def field(t, y, *gains):
        return rate * y * sum(gains, torch.ones(()))

    gain = vector(1, 2, 3)
    for args in [(gain,), (2.0,), (3.0,), (gain, gain), (gain, 2 * gain), (gain, gain), ()]:
        for rate in (1.0, 1.0, 1.0, 1.0, 0.0, -1.0, 2):  # noqa: B007
            assert_current(field, args=args)
    assert is_skipped(calls, lambda t, y, gain: gain * y, Y0, (gain,))


def test_the_form_of_the_state_and_of_the_time_is_seen(calls):
    def field(t, y):
        first = y if isinstance(y, torch.Tensor) else y[0]
        slope = first * (len(first) + t.ndim + 2 * (first.dtype == torch.float64) + t.requires_grad)
        return slope if isinstance(y, torch.Tensor) else type(y)([slope, y[1] * len(y)])

    for y0 in [Y0, Y0[:2], Y0.float(), (Y0, Y0), (Y0[:2], Y0), [Y0, Y0]]:
        assert is_skipped(calls, field, y0)
        assert_current(field, y0)
    pure = traced(field).pure
    assert traced(field, per_sample=True).pure is not pure
    assert traced(field, stops=T.clone().requires_grad_()).pure is not pure


def test_other_bases_are_seen(calls):
    class Field(Base):
        pass

    assert is_skipped(calls, Field())
    Field.__bases__ = (OtherBase,)
    assert_current(Field())


def test_a_class_that_is_registered_with_an_abstract_one_is_seen(calls):
    class Damped(abc.ABC):  # noqa: B024
        pass

    def field(t, y, medium):
        return -y if isinstance(medium, Damped) else y

    assert is_skipped(calls, field, Y0, (Slotted(),))
    Damped.register(Slotted)
    assert_current(field, args=(Slotted(),))


def test_pytorchs_settings_are_seen(calls):
    def field(t, y):
        return y * (1 + torch.is_grad_enabled()) + torch.ones(3) / 3

    assert is_skipped(calls, field)
    with torch.no_grad():
        assert_current(field)
    for context in [torch.autocast("cpu"), torch.device("cpu")]:
        with context:
            assert not is_skipped(calls, field)
    torch.set_default_dtype(torch.float64)
    try:
        calls.clear()
        traced(field)
        assert calls
    finally:
        torch.set_default_dtype(torch.float32)


def factored(t, y, k):
    try:
        return y @ torch.linalg.cholesky(k.diag())
    except RuntimeError:
        return -y


def looked_up(t, y, k):
    try:
        return y * k.index_select(0, 7 * (k < 0).long())
    except IndexError:
        return -y


def masked(t, y, k):
    slope = y.clone()
    slope[:, (k > 0).nonzero()[:, 0]] = 0
    return slope


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y, k: y * k[0].item(),
        lambda t, y, k: y * float(k[0]),
        lambda t, y, k: y * math.exp(k[0]),
        lambda t, y, k: y * k.tolist()[0],
        lambda t, y, k: y if k[0] > 0 else -y,
        lambda t, y, k: y * max(k[0], k[1]),
        lambda t, y, k: y * ([k[0]] == [k[2]]),
        lambda t, y, k: y * torch.equal(k, k.abs()),
        lambda t, y, k: y * len(k[k > 0]),
        lambda t, y, k: y * len(k.nonzero()),
        lambda t, y, k: y * len(k.unique()),
        lambda t, y, k: y * len(torch.where(k > 0)[0]),
        lambda t, y, k: y * len(k.masked_select(k > 0)),
        lambda t, y, k: y * len(k.repeat_interleave((k > 0).long())),
        lambda t, y, k: y * k.storage_offset(),
        factored,
        looked_up,
        masked,
    ],
)
def test_a_call_that_depends_on_values_is_always_watched(field, calls):
    k = vector(1, 2, 1)
    assert not is_skipped(calls, field, Y0, (k,))
    k.copy_(vector(-1, 0, 3))
    assert_current(field, args=(k,))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.nfe = 0
        self.net = linear()

    def forward(self, t, y):
        self.nfe += 1
        return self.net(y).tanh()


class Keeping(Counting):
    def forward(self, t, y):
        self.latest = y.detach()
        return -y


def test_a_counter_is_kept_without_a_call(calls):
    for solve in range(5):
        field = Counting()
        field.nfe = 10 * solve
        calls.clear()
        solution = odeflow.solve(field, Y0, T)
        assert field.nfe == 10 * solve + solution.stats.nfe
        solution.ys.sum().backward()
        assert field.nfe == 10 * solve + solution.stats.nfe + solution.stats.backward_nfe
        assert bool(calls) == (solve < 2)
    field.nfe = torch.tensor(0)
    assert odeflow.solve(field, Y0, T).stats.nfe == field.nfe


def test_a_counter_that_comes_to_be_read_is_refused(calls):
    def field(t, y, counting, other):
        return counting(t, y) * other.nfe

    counting = Counting()
    is_skipped(calls, field, Y0, (counting, Counting()))
    with pytest.raises(odeflow.BackendError):
        odeflow.solve(field, Y0, T, args=(counting, counting), backend="native", **STEPS)


def test_a_field_that_reads_the_name_of_its_counter_anywhere_is_always_watched(calls):
    def field(t, y, counting, table):
        return counting(t, y) * table["nfe"]

    assert not is_skipped(calls, field, Y0, (Counting(), {"nfe": 0}))


def test_a_field_with_other_effects_is_always_watched(calls):
    def counting(t, y, log):
        log["calls"] += 1
        return -y

    def resetting(t, y, log):
        log["calls"] = 0
        return -y

    def emptying(t, y, log):
        log *= 0
        return -y

    assert not is_skipped(calls, Keeping())
    for field, log in [(counting, {"calls": 0}), (resetting, {"calls": 0}), (emptying, [])]:
        assert not is_skipped(calls, field, Y0, (log,))


def test_a_field_that_is_another_in_every_solve_is_seldom_proved(monkeypatch):
    proofs = []
    prove = trace.prove
    monkeypatch.setattr(trace, "prove", lambda *args: (proofs.append(1), prove(*args))[1])
    for rate in range(100):
        assert_current(lambda t, y, rate: rate * y, args=(rate / 7,))
    assert len(proofs) <= 6


def test_fields_of_one_class_that_take_turns_all_get_proofs(calls):
    fields = [nn.Sequential(linear(3, width), linear(width, 3)) for width in (4, 5, 6)]
    for _ in range(20):
        calls.clear()
        for net in fields:
            assert_current(lambda t, y, net=net: net(y))
    assert not calls


def test_a_proof_keeps_no_model_alive(calls):
    class Local(Model):
        def forward(self, t, y):
            self.power += 1
            return self.net[3](self.net[0](torch.cat([y, y[:, :1]], 1))) + self.slotted.gain

    model = Local()
    assert is_skipped(calls, model)
    references = [weakref.ref(thing) for thing in (Local, Local.forward, model, model.net[0].weight)]
    del Local, model
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_model_in_training_agrees_with_eager(calls):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for solve in range(5):
        calls.clear()
        agree(model, Y0, T, list(model.parameters()), **STEPS)
        assert solve < 2 or not calls
        for parameter in model.parameters():
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y, index: -y[:, index],
        lambda t, y, index: -y.index_select(1, index),
        lambda t, y, index: -y.gather(1, index.expand(4, 3)),
        lambda t, y, index: -y.index_add(1, index, y),
        lambda t, y, index: -y.scatter_add(1, index.expand(4, 3), y),
        lambda t, y, index: -y @ F.embedding(index, MATRIX),
    ],
)
@pytest.mark.parametrize("stray", [7, -1])
def test_an_index_that_leaves_its_range_is_met_as_eager_meets_it(field, stray, calls):
    index = INDEX.clone()

    def outcome(backend):
        try:
            return (
                odeflow.solve(field, Y0, T, args=(index,), backend=backend, **STEPS)
                .ys.round(decimals=8)
                .tolist()
            )
        except (IndexError, RuntimeError) as error:
            return type(error)

    for _ in range(3):
        calls.clear()
        outcome("auto")
    assert not calls
    index[0] = stray
    assert outcome("auto") == outcome("eager")


@pytest.mark.parametrize("y0", [Y0, (Y0, Y0[0])])
def test_the_dropin_skips_the_call_too(y0, calls):
    def field(t, y):
        return tuple(-member for member in y) if isinstance(y, tuple) else -y

    for _ in range(3):
        calls.clear()
        ys = dropin.odeint(field, y0, T)
    close(leaves_of(ys)[0][-1], Y0 * math.exp(-0.75))
    assert not calls
