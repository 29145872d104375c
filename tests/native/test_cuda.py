"""The CUDA kernels: compiled by NVRTC, run on an emulated warp, and run on a GPU where there is one."""

import ctypes
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import odeflow
from odeflow.backends.native import adjoint, run
from odeflow.backends.native.build import compiler_name, load_library
from odeflow.backends.native.cuda import CudaKernel, compile_cubin
from odeflow.backends.native.source import Passes, kernel_source
from odeflow.methods.tableaus import TSIT5
from odeflow.solve import pose
from tests.native.compare import randn, results
from tests.support import close

linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA kernels are for Linux")


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 35), nn.Linear(35, 3)

    def forward(self, t, y, rates):
        return self.last(nn.functional.softplus(self.first(y)).tanh()) * t.cos() - rates.exp() * y.erf()


class Emulated(CudaKernel):
    def __init__(self, source):
        shell = Path(__file__).with_name("warp_emulation.h").read_text()
        self.library = load_library(shell.replace("// KERNEL", source), compiler_name(), False)
        self.library.run.restype = ctypes.c_bool
        self._device, self._tape_bytes = "cpu", {}

    def _launch(self, name, rows, *arguments):
        assert self.library.run(name.encode(), -(-rows // 32), (ctypes.c_char_p * len(arguments))(*arguments))


def solved(backend, gradient, device="cpu"):
    torch.manual_seed(0)
    field = Field().double().to(device)
    y0, rates, deltas = (
        randn(*shape).detach().to(device).requires_grad_() for shape in [(37, 3), (37, 1), (1, 37, 3)]
    )
    t, jumps = torch.rand(2, 37).double().sort(0).values.to(device), odeflow.Jumps([0.5], deltas)
    options = {"args": (rates,), "jumps": jumps, "gradient": gradient, "rtol": 1e-5}
    return results(field, y0, t, [y0, rates, deltas, *field.parameters()], backend, **options)[1]


@linux
@pytest.mark.parametrize(
    ("passes", "dtype"),
    [(Passes.FORWARD, torch.float64), (Passes.REVERSIBLE, torch.float32), (Passes.ADJOINT, torch.float32)],
)
def test_nvrtc_compiles_the_kernel(passes, dtype):
    pytest.importorskip("nvidia", reason="it needs the package nvidia-cuda-nvrtc")
    y0, rates = randn(4, 3, dtype=dtype), randn(4, 1, dtype=dtype)
    problem = pose(Field().to(dtype), y0, [0, 1], (rates,), "tsit5", 1e-5, 1e-7, None, 100, None, None)
    field, _ = run.trace(problem, [y0])
    assert compile_cubin(kernel_source(field, TSIT5, passes, cuda=True), (8, 0)).startswith(b"\x7fELF")


@linux
@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(4), "adjoint"])
def test_an_emulated_warp_matches_eager(gradient, monkeypatch):
    def emulated(field, tableau, passes, state):
        return Emulated(kernel_source(field, tableau, passes, cuda=True))

    for module in (run, adjoint):
        monkeypatch.setattr(module, "kernel_for", emulated)
    for actual, expected in zip(solved("native", gradient), solved("eager", "checkpoint"), strict=True):
        close(actual, expected, 1e-3 if gradient == "adjoint" else 1e-8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(4), "adjoint"])
def test_a_gpu_matches_eager(gradient):
    for actual, expected in zip(
        solved("native", gradient, "cuda"), solved("eager", "checkpoint"), strict=True
    ):
        close(actual.cpu(), expected, 1e-3 if gradient == "adjoint" else 1e-8)
