"""What is refused and why, and that a cached trace never gives a stale result."""

import functools
import gc
import logging
import math
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.backends.native.runtime import build
from odeflow.field.tracing import memory
from odeflow.field.tracing.calls import Caller
from odeflow.field.tracing.recorder import Recorder
from tests.support import close, double

Y0 = torch.ones(4, 3, dtype=torch.float64)
CALLS = []


def end(field, y0=Y0, **options):
    return odeflow.solve(field, y0, [0, 1], **{"backend": "native", "rtol": 1e-9, **options}).ys[-1]


@pytest.fixture
def traces(monkeypatch):
    """Grows by one whenever a call is recorded."""
    calls, end = [], Recorder.end
    monkeypatch.setattr(Recorder, "end", lambda *args: (calls.append(1), end(*args))[1])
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


def unseen(t, y):
    """C code that is given pointers, as an extension is."""
    slope = torch.empty_like(y)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        slope.copy_(y)
    return slope


SCALE, INDEX = double(1.0, grad=True), torch.tensor(1)
MIXED = {
    r"mixes rows \(mean\)": lambda t, y: y.mean(0) - y,
    r"mixes rows \(flip\)": lambda t, y: y.flip(0),
    r"mixes rows \(roll\)": lambda t, y: y.roll(1, 0),
    r"mixes rows \(select\)": lambda t, y: y - y[0],
    r"mixes rows \(mm\)": lambda t, y: y @ y.T @ y,
    r"mixes rows \(by its": lambda t, y: y.T.reshape(4, 3),
    r"mixes rows \(cat\)": lambda t, y: torch.cat([y[:1] * 0, y[1:]]),
}
REFUSED = {
    "changes a Python object": counting,
    r"out of PyTorch \(tolist": lambda t, y: y * y.tolist()[0][0],
    r"out of PyTorch \(numpy": lambda t, y: y * np.sinc(t.numpy()),
    "to code that cannot be traced": lambda t, y: y * math.gamma(1 + t),
    "takes a Python number": lambda t, y: y.roll(INDEX.item(), 1).narrow(1, INDEX, 1).expand(4, 3),
    "uses lgamma": lambda t, y: y.lgamma(),
    "selects by a mask": lambda t, y: y * y[y > 0].mean(),
    "custom autograd function": lambda t, y: Doubled.apply(y * SCALE),
    "complex": lambda t, y: (y * 1j).abs(),
    "cannot see it": unseen,
}


@pytest.mark.parametrize(("reason", "field"), MIXED.items())
def test_rows_that_mix_cannot_have_their_own_clocks(reason, field):
    with pytest.raises(odeflow.BackendError, match=reason):
        end(field, per_sample=True)


@pytest.mark.parametrize(("reason", "field"), REFUSED.items())
def test_a_refusal_names_the_line_and_is_remembered(reason, field, monkeypatch):
    first = field.__code__.co_firstlineno
    with pytest.raises(odeflow.BackendError, match=reason) as refusal:
        end(field)
    assert any(f"{__file__}:{line} (`" in str(refusal.value) for line in (first, first + 1))
    for _ in range(2):
        solution = odeflow.solve(field, Y0, [0, 0.1], step_size=0.1)
        assert solution.backend == "eager" and solution.backend_reason.endswith(
            str(refusal.value.__context__)
        )
        monkeypatch.setattr(Caller, "observe", None)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("no tensor", {"events": odeflow.Event(lambda t, y: 1.0)}),
        ("does not compile", {"method": "adams"}),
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


def test_replaced_code_and_data_are_seen():
    field = Decay()
    for _ in range(3):
        end(field)
    field.scale.data = double([2.0])
    close(end(field), math.exp(-2))
    field.forward = lambda t, y: -3 * y
    close(end(field), math.exp(-3))


def test_a_replaced_method_a_global_hook_and_a_cache_are_seen():
    class Field(nn.Module):
        def forward(self, t, y):
            return -y

    end(Field())
    Field.forward = lambda self, t, y: -3 * y
    close(end(Field()), math.exp(-3))
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output / 2):
        close(end(Field()), math.exp(-1.5))
    settings = {"k": 1.0}
    rate = functools.lru_cache(lambda: settings["k"])
    for settings["k"] in (1.0, 3.0):
        close(end(lambda t, y: -rate() * y), math.exp(-1))


def test_values_that_python_reads_from_tensors_are_seen():
    k, index, array = double(1.0), torch.tensor(0), np.ones(3)

    def field(t, y):
        return -y * (k.item() if k > 0 else 0.25) * double([1, 2])[index] * torch.from_numpy(array)

    for value, place, factor in [(1.0, 0, 1), (3.0, 0, 1), (-1.0, 1, 1), (-1.0, 1, 3)]:
        k.fill_(value), index.fill_(place), array.fill(factor)
        close(end(field), math.exp(-max(value, 0.25) * (1 + place) * factor))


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


def test_numbers_that_change_become_inputs(traces, compilations):
    def field(t, y, rate, count):
        return (
            -(rate * y).clamp(max=10 + rate) / count + torch.full_like(y, rate) * 0 + torch.tensor(rate) * 0
        )

    for count in range(3, 40):
        rate = 0.11 + count / 7
        close(end(field, args=(rate, count)), math.exp(-rate / count))
    assert len(traces) == 2 and len(compilations) <= 2


def test_no_model_or_class_is_kept_alive(traces):
    references = []
    for _ in range(3):

        class Field(Decay):
            pass

        field = Field()
        end(field)
        references += [weakref.ref(Field), weakref.ref(field.scale)]
    del Field, field
    gc.collect()
    assert len(traces) <= 1 and not any(reference() for reference in references)


def test_shapes_that_never_repeat_are_not_traced_for_ever(monkeypatch):
    monkeypatch.setattr(memory, "_CREDIT", memory._KERNEL + 2 * memory._TRACE)

    def backend(rows):
        return odeflow.solve(
            lambda t, y: -y.abs(), torch.ones(rows, 2), [0, 1], method="euler", step_size=0.125
        ).backend

    assert [backend(rows) for rows in range(8, 13)] == ["native"] * 3 + ["eager"] * 2
    assert [*(backend(12) for _ in range(7)), backend(8)] == [*["eager"] * 6, "native", "native"]


def test_new_closures_and_instances_need_no_new_trace(traces):
    for rate in double([1, 2, 3]).unbind():
        module, rate = Decay(), rate.clone()
        close(end(lambda t, y: module(t, y) * rate), (-rate).exp())  # noqa: B023
    assert len(traces) <= 1


def test_batch_sizes_share_a_kernel_and_stay_right(compilations):
    def field(t, y, rates):
        return -rates * y / len(y)

    for rows in (5, 7, 3, 1, 64, 7):
        rates = torch.rand(rows, 1, dtype=torch.float64)
        close(end(field, torch.ones(rows, 3).double(), args=(rates,)), (-rates / rows).exp())
    assert len(compilations) == 2  # several rows, and a single one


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


def test_a_solve_inside_a_field():
    k = double(1.0, grad=True)

    def field(t, y):
        return -odeflow.solve(lambda s, z: -k * z, y, [0, 1]).ys[-1]

    ys = odeflow.solve(field, Y0, [0, 1], method="euler", step_size=1).ys
    close(torch.autograd.grad(ys[-1, 0, 0], k)[0], math.exp(-1), 1e-4)


@pytest.mark.parametrize("hook", ["trace", "profile"])
def test_a_debugger_or_a_profiler_keeps_its_hook(hook):
    def observer(*_):
        return None

    before = getattr(sys, f"get{hook}")()
    getattr(sys, f"set{hook}")(observer)
    try:
        close(end(Decay()), math.exp(-1))
        with pytest.raises(odeflow.BackendError):
            end(counting)
        assert getattr(sys, f"get{hook}")() is observer
    finally:
        getattr(sys, f"set{hook}")(before)


def test_the_log_says_what_compiled(caplog):
    with caplog.at_level(logging.INFO, "odeflow"):
        for field in [Decay(), counting] * 2:
            dropin.odeint(field, Y0, double([0, 1]))
    compiled, refused = caplog.messages
    assert compiled.startswith("odeflow: Decay (") and "on the native backend" in compiled
    assert "counting" in refused and "on the eager backend" in refused and "CALLS.append(1)" in refused


def test_a_first_call_imports_no_compiler_of_pytorch_and_a_switch_logs_it():
    script = (
        "import sys, torch, odeflow; k = torch.ones(2, requires_grad=True)\n"
        "odeflow.solve(lambda t, y: k.exp() * y.lerp(-y, t), torch.ones(3, 2), [0, 1]).ys.sum().backward()\n"
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=os.environ | {"ODEFLOW_LOG": "1"}
    )
    assert done.returncode == 0 and b"runs on the native backend" in done.stderr, done.stderr


def test_a_long_compilation_says_what_it_is(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "SILENT_SECONDS", 0)
    end(lambda t, y: -y.erf().atan())
    assert "odeflow is compiling a kernel" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "value"), [("CXX", "no-such-compiler"), ("ODEFLOW_COMPILE", "0")])
def test_without_a_compiler_all_is_eager(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    solution = odeflow.solve(Decay(), Y0, [0, 1])
    assert solution.backend == "eager" and value in solution.backend_reason
    close(dropin.odeint(Decay(), Y0, double([0, 1]))[-1], math.exp(-1))


def test_export_and_a_full_graph_are_refused_plainly():
    class Model(nn.Module):
        def forward(self, y0):
            return odeflow.solve(lambda t, y: -y, y0, [0, 1]).ys

    with pytest.raises(odeflow.BackendError, match=r"does not work with torch\.export"):
        torch.export.export(Model(), (Y0,), strict=False)
    with pytest.raises(RuntimeError, match=r"does not work with torch\.export or with fullgraph=True"):
        torch.compile(Model(), fullgraph=True, backend="eager")(Y0)
