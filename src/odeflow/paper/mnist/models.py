"""The four networks of Table 1."""

from torch import Tensor, cat, nn

from odeflow.control.controller import Controller
from odeflow.gradients.adjoint import Adjoint
from odeflow.nn.block import ODEBlock
from odeflow.paper.mnist.data import SIDE

WIDTH = 64
TOLERANCE = 1e-3
NAMES = {"mlp": "MLP", "resnet": "ResNet", "rknet": "RK-Net", "odenet": "ODE-Net"}
METHODS = {"dopri5": "Runge-Kutta", "adams": "Adams"}

ADJOINT = Adjoint(rtol=1e-2, atol=1e-2, seminorm=True)
"""ReLU makes the adjoint's slope jump, so a tighter backward solve takes many steps, for a gradient that the
forward tolerance limits anyway."""


def _norm() -> nn.Module:
    return nn.GroupNorm(32, WIDTH)


class ConvolutionalField(nn.Module):
    """Norm, ReLU and convolution, twice, then a norm. Each convolution sees t as a 65th channel."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(_norm() for _ in range(3))
        self.convs = nn.ModuleList(nn.Conv2d(WIDTH + 1, WIDTH, 3, padding=1) for _ in range(2))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        for norm, conv in zip(self.norms, self.convs, strict=False):
            y = conv(cat([t.expand_as(y[:, :1]), norm(y).relu()], 1))
        return self.norms[2](y)


class _Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([_norm(), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)])

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Classifier(nn.Module):
    """A stem that takes an image to 64 maps of 6×6, the body that the models differ in, and a head."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, WIDTH, 3))
        for _ in range(2):
            self.stem.extend([_norm(), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 4, 2, 1)])
        self.body = body
        self.head = nn.Sequential(
            _norm(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)
        )

    @property
    def field(self) -> nn.Module:
        """That of a body which is an `ODEBlock`."""
        return self.body.get_submodule("field")

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.stem(images)))


def block(
    field: nn.Module, method: str, tolerance: float, gradient: str | Adjoint = "checkpoint"
) -> ODEBlock:
    """The field's flow from t = 0 to 1. It is eager, so that time and memory include no compiler's."""
    return ODEBlock(field, method=method, rtol=tolerance, atol=tolerance, gradient=gradient, backend="eager")


def paper_block(field: nn.Module, name: str) -> ODEBlock:
    """The solver at the paper's tolerance. The RK-Net and the ODE-Net differ only in their gradient."""
    return block(field, "dopri5", TOLERANCE, ADJOINT if name == "odenet" else "backprop")


def loose_block(field: nn.Module, name: str) -> ODEBlock:
    """The solver of the short schedule, which mostly takes one step each way.

    Its gradient is rough, but the time buys more epochs, and the network holds under the paper's tolerance.
    """
    gradient = Adjoint(rtol=0.5, atol=0.5, seminorm=True) if name == "odenet" else "backprop"
    controller = Controller(first_step=1.0, check_gradient=False)
    return ODEBlock(field, method="bosh3", rtol=0.1, atol=0.1, gradient=gradient, controller=controller)


def build(name: str) -> nn.Module:
    """One of `NAMES`."""
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 300), nn.ReLU(), nn.Linear(300, 10))
    if name == "resnet":
        return Classifier(nn.Sequential(*(_Residual() for _ in range(6))))
    return Classifier(paper_block(ConvolutionalField(), name))
