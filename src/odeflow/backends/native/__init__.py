"""The native backend: a small compiler from a field to one kernel for the solve, and one for its reverse.

- trace.py: Dynamo's graph of the field, and the guards that keep it valid.
- tape.py: that graph as ATen operations.
- lower.py: those as a program for one row. prelude.py keeps what depends on neither t nor y.
- emit.py: the program and its derivative as C++, which source.py puts among the headers in kernels/.
- build.py and cuda.py: the compiled kernel, cached on disk.
- run.py: a solve on it, and its reverse. adjoint.py solves backward instead.
"""

from odeflow.backends.native.runtime.forward import NativeRun

__all__ = ["NativeRun"]
