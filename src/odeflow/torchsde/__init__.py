"""A drop-in for torchsde: `import odeflow.torchsde as torchsde`."""

from odeflow.torchsde.api import sdeint, sdeint_adjoint
from odeflow.torchsde.modules import BaseSDE, SDEIto, SDEStratonovich

__all__ = ["BaseSDE", "SDEIto", "SDEStratonovich", "sdeint", "sdeint_adjoint"]

__version__ = "0.2.6"
"""The release of torchsde whose interface this is."""


def __getattr__(name: str) -> None:
    """Explains why torchsde's Brownian motions are not found."""
    is_motion = "brownian" in name.lower()
    remedy = " It draws its own paths: leave out bm, and repeat them with torch.manual_seed." * is_motion
    raise AttributeError(f"odeflow.torchsde has no {name}.{remedy}")
