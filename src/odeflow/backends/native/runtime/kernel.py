"""A compiled kernel on the CPU, and the choice between that and one on CUDA."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import PyDLL, c_char_p, c_int, c_longlong
from functools import lru_cache

import torch
from torch import Tensor

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.source import Passes, Source, asked_layout, cuda_holder, kernel_source
from odeflow.backends.native.runtime.build import compiler_name, load_library
from odeflow.backends.native.runtime.cuda import CudaKernel, cuda_kernel
from odeflow.field.tracing.memory import Family
from odeflow.methods.base import Method
from odeflow.methods.scheme import Scheme
from odeflow.problem.errors import BackendError


class CpuKernel:
    """The entry points of cpu.h. Each pass returns the evaluations of its busiest row."""

    def __init__(self, library: PyDLL) -> None:
        self._library = library
        entries = {
            "tape_bytes": [c_longlong] * 2,
            "activation_bytes": [c_longlong] * 2,
            "forward": [c_char_p, c_int],
            "reverse": [c_char_p, c_char_p, c_int],
        }
        for name, arguments in entries.items():
            if hasattr(library, name):
                getattr(library, name).argtypes = arguments
                getattr(library, name).restype = c_longlong

    def tape_bytes(self, rows: int, budget: int) -> int:
        return int(self._library.tape_bytes(rows, budget))

    def activation_bytes(self, rows: int, attempts: int) -> int:
        return int(self._library.activation_bytes(rows, attempts))

    def forward(self, job: bytes, report: Tensor) -> int:
        return _checked(self._library.forward(job, torch.get_num_threads()))

    def reverse(self, job: bytes, pullback: bytes, evaluations: Tensor) -> int:
        return _checked(self._library.reverse(job, pullback, torch.get_num_threads()))


Kernel = CpuKernel | CudaKernel


def _checked(evaluations: int) -> int:
    if evaluations < 0:
        raise MemoryError(
            "There is no memory left for the native kernel. Use fewer threads, or a smaller field."
        )
    return evaluations


@lru_cache(maxsize=256)
def cpu_kernel(source: Source, single_row: bool, compiler: str) -> CpuKernel:
    """Fields that differ only in their tensors, numbers or batch size have one source, and share this."""
    return CpuKernel(load_library(source.files(), source.entry, compiler, vectorise=single_row))


def kernel_for(
    field: Lowered, method: Method, passes: Passes, state: Tensor, family: Family | None = None
) -> Kernel:
    """The kernel for the device of `state`. A failure to build it is remembered too."""
    scheme = method.scheme
    assert scheme is not None
    key = _key(method, passes, state)
    kernel: Kernel | str | None = field.kernels.get(key)
    if kernel is None:
        try:
            if state.is_cuda:
                holder = cuda_holder(field)
                source = kernel_source(field, scheme, passes, holder)
                kernel = cuda_kernel(source, holder, state.device)
            else:
                source = kernel_source(field, scheme, passes)
                kernel = cpu_kernel(source, field.rows == 1, key[2])
            if family:
                family.note_kernel(source)
        except BackendError as error:
            kernel = str(error)
        field.kernels[key] = kernel
    if isinstance(kernel, str):
        raise BackendError(kernel)
    return kernel


def _key(method: Method, passes: Passes, state: Tensor) -> tuple[Scheme | None, Passes, str]:
    return method.scheme, passes, compiler_name() if state.is_cpu else asked_layout()


@contextmanager
def building_adjoint(field: Lowered, method: Method, state: Tensor) -> Iterator[None]:
    """Builds the backward solve's kernel on another core meanwhile, unless it is there."""
    if not (method.tableau and state.is_cpu) or _key(method, Passes.ADJOINT, state) in field.kernels:
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel_for, field, method, Passes.ADJOINT, state)  # The backward pass meets any error.
        yield
