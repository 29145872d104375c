"""A compiled kernel on the CPU, and the choice between that and one on CUDA."""

from ctypes import PyDLL, c_char_p, c_int, c_longlong
from functools import lru_cache

import torch
from torch import Tensor

from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.source import Passes, Source, asked_layout, cuda_holder, kernel_source
from odeflow.backends.native.runtime.build import compiler_name, load_library
from odeflow.backends.native.runtime.cuda import CudaKernel, cuda_kernel
from odeflow.field.tracing.memory import Family
from odeflow.methods.base import Method
from odeflow.problem.errors import BackendError


class CpuKernel:
    """The entry points of cpu.h. Each pass returns the evaluations of its busiest row."""

    def __init__(self, library: PyDLL) -> None:
        self._library = library
        entries = {
            "tape_bytes": [c_longlong] * 2,
            "forward": [c_char_p, c_int],
            "reverse": [c_char_p, c_char_p, c_int],
        }
        for name, arguments in entries.items():
            if hasattr(library, name):
                getattr(library, name).argtypes = arguments
                getattr(library, name).restype = c_longlong

    def tape_bytes(self, rows: int, budget: int) -> int:
        return int(self._library.tape_bytes(rows, budget))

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


def kernel_for(field: Lowered, method: Method, passes: Passes, state: Tensor, family: Family | None = None) -> Kernel:
    """The kernel for the device of `state`. A failure to build it is remembered too."""
    tableau = method.tableau
    assert tableau is not None
    key = tableau, passes, compiler_name() if state.is_cpu else asked_layout()
    kernel: Kernel | str | None = field.kernels.get(key)
    if kernel is None:
        try:
            if state.is_cuda:
                holder = cuda_holder(field)
                kernel = cuda_kernel(kernel_source(field, tableau, passes, holder), holder, state.device)
            else:
                source = kernel_source(field, tableau, passes)
                kernel = cpu_kernel(source, field.rows == 1, key[2])
                if family:
                    family.note_kernel(source)
        except BackendError as error:
            kernel = str(error)
        field.kernels[key] = kernel
    if isinstance(kernel, str):
        raise BackendError(kernel)
    return kernel
