"""A drop-in for torchdiffeq: `import odeflow.torchdiffeq as torchdiffeq`, or `install()` for libraries."""

import importlib
import sys

from odeflow.problem.errors import warn
from odeflow.torchdiffeq import _impl as _impl
from odeflow.torchdiffeq import api
from odeflow.torchdiffeq.api import odeint, odeint_adjoint, odeint_dense, odeint_event
from odeflow.torchdiffeq.errors import UnsupportedImport

__all__ = ["install", "odeint", "odeint_adjoint", "odeint_dense", "odeint_event"]

__version__ = "0.2.5"
"""The release of torchdiffeq whose interface this is."""


class _Unsupported:
    """The last finder of modules. It explains why torchdiffeq's other private ones are not found."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith("torchdiffeq._impl."):
            raise UnsupportedImport(
                f"odeflow's drop-in has no {name}: subclasses of torchdiffeq's solvers, and their helpers, "
                "are not supported. Pass an odeflow.Tableau to odeflow.solve, or leave out install()."
            )


def install(backend: str = "auto") -> None:
    """Makes every later `import torchdiffeq` in this process find the drop-in.

    Args:
        backend: That of each call whose `options` name none. "eager" compiles nothing.
    """
    api.set_default_backend(backend)
    if sys.modules.get("torchdiffeq") not in (None, sys.modules[__name__]):
        warn("torchdiffeq is already imported, and modules that hold it keep it. Call install() before them.")
    for name in [name for name in sys.modules if name.startswith("torchdiffeq.")]:
        del sys.modules[name]
    for suffix in ("", "._impl", "._impl.odeint", "._impl.adjoint"):
        sys.modules["torchdiffeq" + suffix] = importlib.import_module(__name__ + suffix)
    if _Unsupported not in sys.meta_path:
        sys.meta_path.append(_Unsupported)
