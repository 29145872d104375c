"""The native backend: a small compiler from a field to one kernel for the solve, and one for its reverse.

trace.py    Dynamo's graph of the field, and the guards that keep it valid
tape.py     that graph as ATen operations
lower.py    those as a program for one row; prelude.py keeps what does not depend on t or y
emit.py     the program and its derivative as C++; source.py puts it between the headers in kernels/
build.py    the compiled library, cached on disk
run.py      a solve on it
"""

from odeflow.backends.native.run import NativeRun

__all__ = ["NativeRun"]
