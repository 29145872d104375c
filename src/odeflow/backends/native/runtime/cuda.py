"""A kernel on CUDA: compiled by NVRTC, and launched on PyTorch's current stream and memory."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_longlong, c_size_t, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeflow.backends.native.compiler.source import Holder, Source
from odeflow.backends.native.runtime.build import announced, cached_file
from odeflow.problem.errors import BackendError

WARP = 32
_ALIGNMENT = 64
MOST_WARPS = 4096
"""Enough to fill a large GPU. Each more would add its own sums to the gradients."""

MOST_SCRATCH = 1 << 29
"""Bytes of working memory for one launch. Beyond it, fewer warps take more rows each."""


class _Sizes(NamedTuple):
    """Bytes: of a row's tape, and of a thread's working memory in each pass."""

    tape: int
    forward: int
    reverse: int


@cache
def _nvrtc() -> ctypes.CDLL:
    """The library that comes with PyTorch's CUDA wheels, or else the system's."""
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"libnvrtc.so.{major or '*'}"
    bundled = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
    try:
        # NVRTC opens this by its bare name, which only works once it is loaded.
        for builtins in bundled[0].parent.glob("libnvrtc-builtins.so.*") if bundled else ():
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(bundled[0]) if bundled else name.removesuffix(".*"))
    except OSError as error:
        raise BackendError(f"NVRTC cannot be loaded ({error}). Install nvidia-cuda-nvrtc") from error


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{what}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_cubin(source: Source, capability: tuple[int, int]) -> bytes:
    """Machine code for GPUs of that compute capability."""
    nvrtc = _nvrtc()
    major = c_int()
    minor = c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    options = [b"--std=c++17", b"--device-as-default-execution-space", b"-w", b"-arch=sm_%d%d" % capability]
    files = source.files()

    def make(path: Path) -> None:
        program = c_void_p()
        names, texts = ((c_char_p * len(files))(*map(str.encode, part)) for part in (files, files.values()))
        entry = files[source.entry].encode()
        nvrtc.nvrtcCreateProgram(byref(program), entry, b"odeflow.cu", len(files), texts, names)
        try:
            with announced():
                failed = nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
            if failed:
                first = _fetch(program, "ProgramLog").decode(errors="replace").partition("\n")[0]
                raise BackendError(f"NVRTC could not compile the kernel ({first})")
            path.write_bytes(_fetch(program, "CUBIN"))
        finally:
            nvrtc.nvrtcDestroyProgram(byref(program))

    return cached_file(f"{major.value}.{minor.value} {options}\n{files}", ".cubin", make).read_bytes()


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    code = getattr(_driver(), name)(*arguments)
    if code:
        text = c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise BackendError(f"CUDA's {name} failed ({(text.value or b'').decode()})")


class CudaKernel:
    """The entry points of cuda.h, as `CpuKernel` has those of cpu.h."""

    def __init__(self, source: Source, holder: Holder, device: torch.device) -> None:
        self._holder = holder
        self._device = device
        self._module = c_void_p()
        self._known_sizes: dict[int, _Sizes] = {}
        cubin = compile_cubin(source, torch.cuda.get_device_capability(device))
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # Makes PyTorch's context current on this thread.
            _call("cuModuleLoadData", byref(self._module), cubin)

    def _launch(self, name: str, warps: int, *arguments: bytes) -> None:
        function = c_void_p()
        values = (c_char_p * len(arguments))(*arguments)
        with torch.cuda.device(self._device):
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            _call("cuModuleGetFunction", byref(function), self._module, name.encode())
            _call("cuLaunchKernel", function, warps, 1, 1, WARP, 1, 1, 0, stream, values, None)

    def _sizes(self, budget: int = 0) -> _Sizes:
        if budget not in self._known_sizes:
            sizes = torch.zeros(3, dtype=torch.int64, device=self._device)
            self._launch("sizes", 1, bytes(c_longlong(budget)), bytes(c_void_p(sizes.data_ptr())))
            self._known_sizes[budget] = _Sizes(*sizes.tolist())
        return self._known_sizes[budget]

    def _run(self, name: str, rows: int, thread_bytes: int, *arguments: bytes) -> None:
        """The scratch goes back to PyTorch at once, which reuses it only later on this stream."""
        wanted = rows if self._holder is Holder.WARP else -(-rows // WARP)
        warps = max(1, min(wanted, MOST_WARPS, MOST_SCRATCH // (WARP * thread_bytes)))
        scratch = torch.empty(warps * WARP * thread_bytes, dtype=torch.uint8, device=self._device)
        self._launch(name, warps, *arguments, bytes(c_void_p(scratch.data_ptr())))

    def tape_bytes(self, rows: int, budget: int) -> int:
        return -(-rows // WARP) * WARP * self._sizes(budget).tape + _ALIGNMENT

    def activation_bytes(self, rows: int, attempts: int) -> int:
        return 0

    def forward(self, job: bytes, report: Tensor) -> int:
        self._run("forward", report.shape[1], self._sizes().forward, job)
        return int(report[3].max())

    def reverse(self, job: bytes, pullback: bytes, evaluations: Tensor) -> int:
        self._run("reverse", len(evaluations), self._sizes().reverse, job, pullback)
        return int(evaluations.max())


@lru_cache(maxsize=256)
def cuda_kernel(source: Source, holder: Holder, device: torch.device) -> CudaKernel:
    return CudaKernel(source, holder, device)
