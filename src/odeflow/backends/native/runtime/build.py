"""Compiles a kernel with the system's C++ compiler, and keeps it on disk."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from odeflow.problem.errors import BackendError
from odeflow.torch_private.dispatch import extension_path

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-w",
    "-Wno-psabi",
]
# None of these gives up NaN, infinity or the order of a sum, as -ffast-math would.
_FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]

SILENT_SECONDS = 1.8

_SPARES = (ctypes.c_void_p * 64)()


def cache_directory() -> Path:
    """ODEFLOW_CACHE, or odeflow's folder in the user's cache."""
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    usual = os.environ.get("XDG_CACHE_HOME") or default
    return Path(os.path.expanduser(os.environ.get("ODEFLOW_CACHE") or Path(usual, "odeflow")))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def cached_file(key: str, suffix: str, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes, once per key. It appears whole or not at all, so processes may race.

    Its name holds a digest of its bytes. A crash or a full disk can still cut it short later, and loading
    such a library would kill the process, so one that does not match is made again.
    """
    folder = cache_directory()
    stem = _digest(key.encode())

    def rightful(path: Path) -> Path:
        return folder / f"{stem}-{_digest(path.read_bytes())}{suffix}"

    try:
        for path in folder.glob(f"{stem}-*{suffix}"):
            if path == rightful(path):
                return path
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            made = Path(scratch, stem + suffix)
            make(made)
            return made.replace(rightful(made))
    except OSError as error:
        raise BackendError(
            f"the kernel cache cannot be written ({error}). Set ODEFLOW_CACHE to a folder"
        ) from error


def compiler_name() -> str:
    """CXX, or else the first of the usual names on the PATH."""
    return os.environ.get("CXX") or _usual_compiler(os.environ.get("PATH"))


@cache
def _usual_compiler(path: str | None) -> str:
    return next((name for name in ("c++", "g++", "clang++") if shutil.which(name, path=path)), "c++")


@cache
def _compiler(name: str) -> tuple[list[str], str]:
    """The command, and its predefined macros, which tell its version and the CPU's features."""
    command = [*shlex.split(name), *_FLAGS]
    if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
        command.append("-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native")
    try:
        asked = subprocess.run(
            [*command, "-dM", "-E", "-xc++", "-"], input="", capture_output=True, text=True
        )
    except OSError:
        return [], ""
    return (command, "\n".join(sorted(asked.stdout.splitlines()))) if asked.returncode == 0 else ([], "")


def missing_compiler(compiler: str | None = None) -> str | None:
    """Says so, if there is none that works."""
    compiler = compiler or compiler_name()
    if _compiler(compiler)[0] and os.name == "posix":
        return None
    return (
        f"there is no working C++ compiler ({compiler}). Install g++ or clang++ on Linux or macOS, "
        "or name one in CXX"
    )


def compile_command(compiler: str, vectorise: bool) -> tuple[list[str], str]:
    """The compiler with its flags, and what identifies it. `vectorise` turns on its own vectoriser."""
    if missing_compiler(compiler):
        raise BackendError(missing_compiler(compiler))
    command, macros = _compiler(compiler)
    flags = ["-mprefer-vector-width=512"] if "__AVX512DQ__" in macros else []
    if vectorise and "__clang__" not in macros:
        flags += ["-ftree-vectorize", "-fvect-cost-model=dynamic"]
    return [*command, *flags], macros


@contextmanager
def announced() -> Iterator[None]:
    """Says what is going on, if it takes long."""
    message = (
        f"odeflow is compiling a kernel for this field, and will keep it in {cache_directory()}. "
        'To run without one, pass backend="eager" or set ODEFLOW_COMPILE=0.'
    )
    timer = threading.Timer(SILENT_SECONDS, print, [message], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def load_library(files: Mapping[str, str], entry: str, compiler: str, vectorise: bool) -> ctypes.PyDLL:
    """The compiled kernel. It is called with the interpreter's lock, which it releases itself."""
    command, macros = compile_command(compiler, vectorise)

    def make(path: Path) -> None:
        for name, text in files.items():
            path.with_name(name).write_text(text, encoding="utf-8")
        line = [*command, "-shared", "-o", str(path), "-xc++", str(path.with_name(entry))]
        with announced():
            done = subprocess.run(line, capture_output=True)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            first = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
            raise BackendError(f"{command[0]} could not compile the kernel ({first}). Name another in CXX")

    key = "\n".join([*command, macros, *platform.libc_ver(), entry, *files.values()])
    path = cached_file(key, ".so", make)
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise BackendError(
            f"the kernel cannot be loaded ({error}). Delete it, or change ODEFLOW_CACHE"
        ) from error
    library.connect_host(_host())
    return library


@cache
def _host() -> ctypes.Array[ctypes.c_void_p]:
    """The `Host` of host.h. Looking up OpenMP through PyTorch finds the very runtime that it uses."""
    python = ctypes.pythonapi
    parallel = getattr(ctypes.CDLL(extension_path()), "GOMP_parallel", None)
    functions = [parallel, python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyErr_CheckSignals]
    return (ctypes.c_void_p * 5)(*(ctypes.cast(x, ctypes.c_void_p) for x in [*functions, _SPARES]))  # type: ignore[arg-type]
