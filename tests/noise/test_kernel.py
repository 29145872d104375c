"""The kernels follow the eager backend's paths, and give its gradients."""

import math
import sys

import pytest
import torch

import odeflow
from odeflow.backends.native import run
from odeflow.backends.native.compiler.source import Holder, Passes, kernel_source
from odeflow.backends.native.runtime.cuda import compile_cubin
from tests.native.compare import agree
from tests.native.test_cuda import emulate, gpu, holders, stack_frames
from tests.noise.support import CASES, Equation, wiener, with_gradients
from tests.support import close, double

T = [0, 0.033, 0.035, 0.1, 0.5, 0.77, 0.77, 1.02]


def stopping(equation, method, calculus, rows, t=T, device="cpu"):
    """The arguments of a solve of 44 steps with stops and a jump, and as `wrt` the tensors that it reads."""
    y0, deltas = (torch.randn(*lead, rows, 3).double().to(device).requires_grad_() for lead in [(), (1,)])
    options = {"field": equation, "y0": y0, "t": t, "noise": equation.noise(calculus), "method": method}
    options |= {"step_size": 0.025, "stops": [0.034, 0.6], "jumps": odeflow.Jumps([0.77], deltas)}
    return options, [deltas, *equation.parameters()]


@pytest.mark.parametrize(("method", "calculus", "kind"), [CASES[index] for index in (0, 1, 3, 6, 7)])
def test_each_kind_of_noise_and_of_stage(method, calculus, kind):
    """The other methods differ from these only in their coefficients."""
    equation = Equation(kind)
    for t, gradient in [(T, "checkpoint"), (T[::-1], odeflow.Checkpoint(states=2))]:
        options, wrt = stopping(equation, method, calculus, 11, t)
        native, eager = agree(**options, wrt=wrt, gradient=gradient)
        assert (native.stats.nfe, native.stats.accepted) == (eager.stats.nfe, eager.stats.accepted)


def test_a_path_is_the_same_to_the_bit_in_any_batch_and_on_any_threads():
    equation, y0, threads = Equation("diagonal"), torch.randn(70, 3).double(), torch.get_num_threads()
    solved = []
    try:
        for rows, count in [(70, 1), (70, 3), (9, 2)]:
            torch.set_num_threads(count)
            options = {"noise": equation.noise(), "step_size": 0.025, "backend": "native"}
            solved.append(odeflow.solve(equation, y0[:rows], T, **options).ys)
    finally:
        torch.set_num_threads(threads)
    assert solved[0].equal(solved[1]) and solved[0][:, :9].equal(solved[2])


def test_a_long_solve_is_reversed_in_flat_memory(monkeypatch):
    reserved, reserve = [], run.reserve
    monkeypatch.setattr(run, "reserve", lambda *given: (reserved.append(reserve(*given)), reserved[-1])[1])
    equation, y0 = Equation("diagonal"), torch.randn(9, 3).double()

    def gradients(steps, gradient):
        options = {
            "noise": equation.noise(),
            "step_size": 1 / steps,
            "gradient": gradient,
            "backend": "native",
        }
        return with_gradients([odeflow.solve(equation, y0, [0, 1], **options).ys], equation.parameters())

    gradients(100, "checkpoint")
    for few, every in zip(gradients(5000, "checkpoint"), gradients(5000, "backprop"), strict=True):
        assert few.equal(every)
    short, long, whole = (sum(array.nbytes for array in arrays.values()) for arrays, _ in reserved)
    assert short == long < whole / 10


def test_rows_with_their_own_times_signals_and_costs():
    rows = 13
    t = torch.rand(5, rows).double().sort(0).values - 0.3
    t[:, 1], t[3:, 2], t[:, 3] = t[:, 1].flip(0), t[2, 2], t[:, 3] / 100
    y0, values, weights = (
        torch.randn(shape).double().requires_grad_() for shape in [(rows, 2), (4, rows, 2), 2]
    )
    u = odeflow.Signal(torch.rand(4, rows).double().sort(0).values, values, "hold")
    noise = odeflow.Noise(
        lambda t, y: (y[0] * u(t), weights[1] * y[1].cos()), calculus="stratonovich", seed=-7
    )
    options = {"noise": noise, "method": "reversible_heun", "step_size": 0.02}
    options["running_cost"] = lambda t, y: (y[0] * weights).square().sum(1)

    state = y0, y0[:, 1].detach()
    native, eager = agree(lambda t, y: (u(t) - y[0], y[0][:, 0]), state, t, [values, weights], **options)
    assert native.stats.accepted.equal(eager.stats.accepted)


def test_rows_that_mix_are_one_system():
    y0, spread = torch.randn(7, 5, requires_grad=True), torch.rand(5, requires_grad=True)
    options = {"noise": odeflow.Noise(lambda t, y: spread * y.std(0), seed=2**63), "step_size": 0.1}
    agree(lambda t, y: y.mean(0) - y, y0, T, [spread], 2e-5, **options)


def test_terms_that_branch_on_time_and_count_their_calls():
    class Branching(Equation):
        calls = 0

        def forward(self, t, y):
            self.calls += 1
            return super().forward(t, y)

        def diffusion(self, t, y):
            return super().diffusion(t, y) if t < 0.31 else self.matrix[:, 0] * y

    equation = Branching("diagonal")
    options, wrt = stopping(equation, "euler", "ito", 11)
    assert odeflow.solve(**options, backend="native").stats.nfe == equation.calls
    agree(**options, wrt=wrt)


def test_higher_derivatives_follow_the_kernel_s_path():
    equation = Equation("diagonal")
    options, _ = stopping(equation, "milstein", "ito", 11, T[:4])
    y0 = options["y0"]

    def second(backend):
        (first,) = torch.autograd.grad(
            odeflow.solve(**options, backend=backend).ys.sin().sum(), y0, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), [y0, *equation.spread.parameters()])

    for pair in zip(second("native"), second("eager"), strict=True):
        close(*pair, 1e-9)


def test_float32_has_the_path_of_float64():
    t = torch.linspace(0, 1, 38)
    close(wiener((1024, 8), t, 0.1, 5, torch.float32, backend="native"), wiener((1024, 8), t, 0.1, 5), 2e-4)
    with pytest.raises(odeflow.SolveError, match="max_steps"):
        wiener((1024, 8), t, 1e-12, 5, torch.float32, backend="native", max_steps=10)


def test_a_row_that_fails_spoils_no_other_s_gradient():
    rate = double(1.0, True)
    options = {"noise": odeflow.Noise(lambda t, y: 0.1 * rate * y, seed=0), "step_size": 0.05}
    options |= {"per_sample": True, "on_failure": "status", "backend": "native"}
    found = []
    for middle in (0, 9):
        solution = odeflow.solve(lambda t, y: rate * y**3, double([[0.1], [middle], [0.2]]), T, **options)
        found.append(with_gradients([solution.ys[:, ::2]], [rate]))
    assert solution.status.tolist() == [0, odeflow.Status.NOT_FINITE, 0] and math.isnan(
        solution.ys[-1, 1].item()
    )
    for pair in zip(*found, strict=True):
        close(*pair, 1e-14)


def test_the_default_call_compiles(monkeypatch):
    monkeypatch.delenv("ODEFLOW_COMPILE")
    assert odeflow.solve(**stopping(Equation("diagonal"), None, "ito", 11)[0]).backend == "native"


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are for Linux")
@holders
def test_cuda_s_kernels_on_an_emulated_warp(holder, monkeypatch):
    emulate(holder, monkeypatch)
    asked, emulated = [], run.kernel_for
    monkeypatch.setattr(run, "kernel_for", lambda *given: (asked.append(given), emulated(*given))[1])
    case = (
        ("sra1", "ito", "additive")
        if holder is Holder.WARP
        else ("reversible_heun", "stratonovich", "general")
    )
    rows = 3 if holder is Holder.WARP else 35
    options, wrt = stopping(Equation(case[2]), *case[:2], rows, T[:4])
    agree(**options, wrt=wrt, gradient=odeflow.Checkpoint(2))
    pytest.importorskip("nvidia", reason="it needs the package nvidia-cuda-nvrtc")
    field, method, *_ = asked[0]
    source = kernel_source(field, method.scheme, Passes.REVERSIBLE, holder)
    assert (
        max(stack_frames(compile_cubin(source, (8, 0)))) < 1536
    )  # The driver reserves this for every thread.


@gpu
@holders
@pytest.mark.parametrize(("method", "calculus", "kind"), CASES)
def test_a_gpu_has_the_paths_of_the_cpu(method, calculus, kind, holder, monkeypatch):
    monkeypatch.setenv("ODEFLOW_CUDA_LAYOUT", holder.value)
    ys = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        options, wrt = stopping(Equation(kind).to(device), method, calculus, 70, device=device)
        ys.append(odeflow.solve(**options, backend="eager").ys)
        if device == "cuda":
            agree(**options, wrt=wrt, tolerance=1e-9)
    close(*ys, 1e-9)
