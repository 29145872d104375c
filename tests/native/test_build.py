"""The compiler, the cache on disk, and other processors."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import odeflow
from odeflow.backends.native.compiler.source import Passes, kernel_source
from odeflow.backends.native.runtime.build import cached_file, compiler_name
from odeflow.methods.explicit.tableaus import TSIT5
from odeflow.methods.scheme import scheme_of
from tests.native.compare import agree, program, randn
from tests.support import close


class Network(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, 21), nn.Tanh(), nn.Linear(21, 9), nn.Softplus(), nn.Linear(9, 3)
        )
        self.to(dtype)

    def forward(self, t, y):
        return self.net(y) * t.sin()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("level", "dtype", "rows"),
    [("x86-64", torch.float32, 11), ("x86-64-v3", torch.float32, 11), ("x86-64-v3", torch.float64, 1)],
)
def test_narrower_vectors(level, dtype, rows, monkeypatch):
    if level.endswith("v3") and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} -march={level}")
    field = Network(dtype)
    agree(field, randn(rows, 3, dtype=dtype), [0, 0.4, 1], list(field.parameters()), 1e-4, rtol=1e-6)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_auto_runs_eager(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    solution = odeflow.solve(lambda t, y: -y, torch.ones(2, 2), [0, 1], backend="auto")
    assert solution.backend == "eager"
    assert f"no working C++ compiler ({compiler})" in solution.backend_reason


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(odeflow.BackendError, match="Set ODEFLOW_CACHE"):
        odeflow.solve(lambda t, y: y.asinh().atan(), torch.ones(2, 7), [0, 1], backend="native")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(len(b))])
def test_a_damaged_file_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path))
    path = cached_file("key", ".so", lambda path: path.write_bytes(b"a kernel"))
    path.write_bytes(damage(path.read_bytes()))
    assert cached_file("key", ".so", lambda path: path.write_bytes(b"a kernel")).read_bytes() == b"a kernel"
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")
def test_a_compiler_is_found_by_its_own_name(tmp_path, monkeypatch):
    (tmp_path / "clang++").symlink_to(shutil.which("g++"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler_name() == "clang++"


def test_racing_writers_never_show_half_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path))

    def make(path):
        with path.open("wb", buffering=0) as file:
            for _ in range(2000):
                file.write(b"x" * 10)

    with ThreadPoolExecutor(8) as pool:
        sizes = list(pool.map(lambda _: cached_file("key", ".so", make).stat().st_size, range(32)))
    assert sizes == [20_000] * 32
    assert len(list(tmp_path.iterdir())) == 1


def test_a_new_process_finds_the_kernel_or_mends_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path))
    call = "odeflow.solve(lambda t, y: y.cos().atan(), torch.ones(2, 11), [0, 1], backend='native').ys"
    expected = eval(call)
    (kernel,) = tmp_path.iterdir()
    made = kernel.stat()

    def in_a_new_process():
        script = f"import odeflow, torch; print({call}[-1, 0, 0].item())"
        return float(subprocess.check_output([sys.executable, "-c", script], text=True))

    close(expected[-1], in_a_new_process(), 0)
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.iterdir()] == [
        (made.st_ino, made.st_mtime_ns)
    ]
    half = kernel.read_bytes()[: made.st_size // 2]
    kernel.unlink()  # This process has the file mapped, so it is replaced and not cut.
    kernel.write_bytes(half)
    close(expected[-1], in_a_new_process(), 0)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="there is no cross compiler for ARM")
def test_the_kernel_compiles_to_neon(tmp_path):
    field = program(Network(torch.float32), randn(4, 3, dtype=torch.float32))
    source = kernel_source(field, scheme_of(TSIT5), Passes.REVERSIBLE)
    for name, text in source.files().items():
        (tmp_path / name).write_text(text, "utf-8")
    command = ["aarch64-linux-gnu-g++", "-std=c++17", "-O2", "-S", "-o-", "-xc++", tmp_path / source.entry]
    assembly = subprocess.run(command, capture_output=True, check=True).stdout
    assert re.search(rb"fmla\s+v\d+\.4s", assembly)
