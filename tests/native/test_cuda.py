"""The CUDA kernels: compiled by NVRTC, run on an emulated warp, and run on a GPU where there is one."""

import ctypes
import random
import re
import struct
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

import odeflow
from odeflow.backends.native import adjoint, form, run
from odeflow.backends.native.compiler.frontend import lowered
from odeflow.backends.native.compiler.lowered import Form
from odeflow.backends.native.compiler.rewrites import simplifier
from odeflow.backends.native.compiler.source import Holder, Passes, cuda_holder, kernel_source
from odeflow.backends.native.gpu import check_worthwhile, cuda_refusal
from odeflow.backends.native.runtime import cuda
from odeflow.backends.native.runtime.build import compiler_name, load_library
from odeflow.backends.native.runtime.cuda import CudaKernel, compile_cubin
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.options import Options
from odeflow.methods.explicit.tableaus import TSIT5
from odeflow.methods.registry import resolve_method
from odeflow.methods.scheme import scheme_of
from odeflow.problem.pose import pose
from tests.native import test_differential as differential
from tests.native.compare import agree, program, randn, results
from tests.native.test_random_fields import RandomField
from tests.signals import reference
from tests.support import TIGHT, close, decay, double

linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are for Linux")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
holders = pytest.mark.parametrize("holder", [Holder.THREAD, Holder.WARP], ids=lambda holder: holder.value)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 35), nn.Linear(35, 3)

    def forward(self, t, y, rates):
        return self.last(
            nn.functional.softplus(self.first(y)).tanh()
        ) * t.cos() - rates.exp() * y.erf().cumsum(1)


class Emulated(CudaKernel):
    def __init__(self, source, holder):
        shell = Path(__file__).with_name("warp_emulation.h").read_text()
        self.library = load_library(source.files() | {"shell.h": shell}, "shell.h", compiler_name(), False)
        self.library.run.restype = ctypes.c_bool
        self._holder, self._device, self._known_sizes = holder, "cpu", {}

    def _launch(self, name, warps, *arguments):
        assert self.library.run(name.encode(), warps, (ctypes.c_char_p * len(arguments))(*arguments))


def emulate(holder, monkeypatch):
    def emulated(field, method, passes, state, family=None):
        return Emulated(kernel_source(field, method.scheme, passes, holder), holder)

    for module in (run, adjoint):
        monkeypatch.setattr(module, "kernel_for", emulated)
    monkeypatch.setattr(
        form, "lowered", lambda *given: lowered(*given[:2], given[2]._replace(one_clock=False))
    )
    monkeypatch.setattr(cuda, "MOST_WARPS", 2)  # So that a warp takes several rows.


def stack_frames(cubin):
    """The bytes of stack that each entry point needs: EIATTR_MIN_STACK_SIZE, in the section .nv.info."""
    (table,), (entry, count, of_names) = (
        struct.unpack_from("Q", cubin, 40),
        struct.unpack_from("3H", cubin, 58),
    )
    sections = [struct.unpack_from("I20xQQ", cubin, table + entry * index) for index in range(count)]
    names = sections[of_names][1]
    ((start, size),) = [rest for name, *rest in sections if cubin.startswith(b".nv.info\0", names + name)]
    records = re.findall(rb"\x04\x12\x08\x00....(....)", cubin[start : start + size], re.DOTALL)
    return [int.from_bytes(record, "little") for record in records]


def solved(backend, gradient, rows, device="cpu"):
    torch.manual_seed(0)
    field = Field().double().to(device)
    y0, rates, deltas = (
        randn(*shape).detach().to(device).requires_grad_() for shape in [(rows, 3), (rows, 1), (1, rows, 3)]
    )
    t, jumps = torch.rand(2, rows).double().sort(0).values.to(device), odeflow.Jumps([0.5], deltas)
    options = {"args": (rates,), "jumps": jumps, "gradient": gradient, "rtol": 1e-5}
    return results(field, y0, t, [y0, rates, deltas, *field.parameters()], backend, **options)[1]


@linux
@pytest.mark.parametrize(
    ("passes", "dtype"),
    [(Passes.FORWARD, torch.float64), (Passes.REVERSIBLE, torch.float32), (Passes.ADJOINT, torch.float32)],
)
@holders
def test_nvrtc_compiles_the_kernel_with_a_small_stack(passes, dtype, holder):
    pytest.importorskip("nvidia", reason="it needs the package nvidia-cuda-nvrtc")
    field = program(Field().to(dtype), randn(4, 3, dtype=dtype), randn(4, 1, dtype=dtype))
    frames = stack_frames(compile_cubin(kernel_source(field, scheme_of(TSIT5), passes, holder), (8, 0)))
    assert 0 < max(frames) <= 1024  # The driver's default, which it has reserved anyway.


@linux
@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(4), "adjoint"])
@holders
def test_an_emulated_warp_matches_eager(gradient, holder, monkeypatch):
    emulate(holder, monkeypatch)
    rows = 69 if holder is Holder.THREAD else 3
    pairs = zip(solved("native", gradient, rows), solved("eager", "checkpoint", rows), strict=True)
    for actual, expected in pairs:
        close(actual, expected, 1e-3 if gradient == "adjoint" else 1e-8)


@linux
def test_each_thread_keeps_its_place_in_a_signal(monkeypatch):
    emulate(Holder.THREAD, monkeypatch)
    times, values = reference.irregular(0)
    field = reference.driven(odeflow.Signal(times, values, "cubic"), double(0.7, True))
    y0 = torch.zeros(3, 2, dtype=torch.float64)
    solution = odeflow.solve(field, y0, [0, 3], backend="native", **TIGHT)
    close(solution.ys[-1], reference.response(times, values, "cubic", 0.7, 0, 3))
    pytest.importorskip("nvidia", reason="it needs the package nvidia-cuda-nvrtc")
    source = kernel_source(program(field, y0), scheme_of(TSIT5), Passes.REVERSIBLE, Holder.THREAD)
    assert max(stack_frames(compile_cubin(source, (8, 0)))) <= 1024


@linux
@pytest.mark.parametrize("seed", range(3))
def test_a_warp_shares_out_a_random_field(seed, monkeypatch):
    emulate(Holder.WARP, monkeypatch)
    torch.manual_seed(seed)
    field, t = RandomField(random.Random(seed), 3, 34, torch.float64), torch.tensor([0, 0.2, 0.5]).double()
    agree(field, randn(3, 34), t.requires_grad_(), [t, *field.tensors], method="bosh3", step_size=0.3)


def network(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    net = nn.Sequential(*layers[:-1])
    return lambda t, y: net(y)


def test_the_batch_and_the_field_pick_the_holder(monkeypatch):
    sizes = [(2, 2, 8), (2000, 2, 8), (2000, 8, 400), (2, 100, 400)]
    few, tiny, wide, huge = (program(network(n, hidden, n), torch.ones(rows, n)) for rows, n, hidden in sizes)
    assert [cuda_holder(field) for field in (few, tiny, wide)] == [Holder.WARP, Holder.THREAD, Holder.WARP]
    with pytest.raises(odeflow.BackendError, match="too large for a CUDA warp"):
        cuda_holder(huge)
    monkeypatch.setenv("ODEFLOW_CUDA_LAYOUT", "warp")
    assert cuda_holder(tiny) is Holder.WARP
    with pytest.raises(odeflow.BackendError, match="a warp cannot share out"):
        cuda_holder(program(lambda t, y: y.gather(1, y.argmax(1, True)) * y, torch.ones(2, 3)))
    monkeypatch.setenv("ODEFLOW_CUDA_LAYOUT", "block")
    with pytest.raises(odeflow.BackendError, match="thread or warp"):
        cuda_holder(tiny)


def test_the_compiler_ignores_the_default_device():
    def field(t, y):
        return y.flip(1) * y.gather(1, y.argmax(1, True))

    y0 = torch.ones(5, 3)
    with torch.device("meta"):
        assert program(field, y0).rows == 5


def why_eager(field, y0, step_size=None, **given):
    """What "auto" would say if the state were on a GPU."""
    problem = pose(field, y0, [0, 1], (), **given)
    options = Options(resolve_method("tsit5"), 1e-5, 1e-7, 1000, odeflow.Controller(), step_size=step_size)
    try:
        with Trace(problem, simplifier) as trace:
            own_clocks = lowered(trace.pure, y0.dtype, Form(bool(problem.schedule.per_sample), False))
        refusal = cuda_refusal(problem, options, is_optional=True)
        return refusal or check_worthwhile(trace.pure.graph, own_clocks, problem, options)
    except odeflow.BackendError as error:
        return str(error)


def test_auto_gives_a_gpu_s_kernel_only_the_steps_that_eager_would_take():
    small, y0 = network(4, 32, 32, 4), torch.ones(64, 4)
    assert why_eager(small, y0, per_sample=True) is why_eager(small, y0, step_size=0.01) is None
    assert why_eager(small, y0[0]) is why_eager(small, y0[:1]) is None
    assert "per_sample=True" in why_eager(small, y0)
    assert "per_sample=True" in why_eager(decay, y0[0])


def test_auto_leaves_to_eager_what_a_gpu_s_kernel_would_slow_or_scramble(monkeypatch):
    small, y0 = network(4, 32, 32, 4), torch.ones(64, 4)
    assert "too large" in why_eager(network(32, 128, 128, 32), torch.ones(1024, 32), per_sample=True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in why_eager(small, y0, per_sample=True)


@gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((50, 4), {"per_sample": True}),
        ((2000, 4), {"per_sample": True}),
        ((50, 4), {"step_size": 0.05}),
        ((4,), {}),
    ],
)
def test_auto_on_a_gpu_takes_eager_s_steps(shape, options):
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).to("cuda", torch.float64)
    y0 = randn(*shape).cuda()
    (auto, actual), (eager, expected) = (
        results(lambda t, y: net(y), y0, [0, 1, 3], [y0, *net.parameters()], backend, **options)
        for backend in ("auto", "eager")
    )
    assert auto.backend == "native" and auto.stats.accepted.equal(eager.stats.accepted)
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, 1e-6)


@gpu
def test_a_short_solve_on_a_gpu_needs_no_kernel():
    y0 = randn(5, 3).cuda()
    (auto, actual), (_, expected) = (
        results(lambda t, y: t * y.sin(), y0, [0, 1], [y0], backend, method="rk4", step_size=1.0)
        for backend in ("auto", "eager")
    )
    assert "too few evaluations" in auto.backend_reason
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, 1e-12)


@gpu
@pytest.mark.parametrize(("name", "dtype"), differential.CASES, ids=str)
def test_each_operation_on_a_gpu_agrees_with_pytorch(name, dtype, monkeypatch):
    def on_the_gpu(functions, one, inputs, like, solve=differential.by_kernel):
        given = one.cuda(), [[x.cuda() for x in xs] for xs in inputs], [x.cuda() for x in like]
        with torch.device("cuda"):  # For the constants that the cases make.
            return [x.cpu() for x in solve(functions, *given)]

    monkeypatch.setattr(differential, "by_kernel", on_the_gpu)
    monkeypatch.setattr("odeflow.backends.native.compiler.source.THREAD_CELLS", 10**5)
    monkeypatch.setenv("ODEFLOW_CUDA_LAYOUT", "thread")
    group, sizes, count, size_of_terms = differential.GROUPS[name]
    assert list(differential.disagreements(group, sizes, count, dtype, size_of_terms)) == []


@gpu
@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(4), "adjoint"])
@holders
def test_a_gpu_matches_eager(gradient, holder, monkeypatch):
    monkeypatch.setenv("ODEFLOW_CUDA_LAYOUT", holder.value)
    pairs = zip(solved("native", gradient, 37, "cuda"), solved("eager", "checkpoint", 37), strict=True)
    for actual, expected in pairs:
        close(actual.cpu(), expected, 1e-3 if gradient == "adjoint" else 1e-8)
