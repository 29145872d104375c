"""Published end values, from the Test Set for IVP Solvers and from Hairer, Nørsett and Wanner."""

import json

import pytest
import torch

import odeflow
from tests.support import DATA

REFERENCES = DATA / "ivp_references.json"
pytestmark = pytest.mark.skipif(
    not REFERENCES.exists(), reason="../shared/data/ivp_references.json is absent"
)


def field_of(problem):
    sides = ", ".join(equation.split("=")[1].strip() for equation in problem["equations"])
    slopes = compile(f"[{sides}]", "equations", "eval")

    def field(t, y):
        entries = {f"y{index}": entry for index, entry in enumerate(y.unbind(-1), 1)}
        return torch.stack(eval(slopes, {"__builtins__": {}}, problem["parameters"] | entries), -1)

    return field


@pytest.mark.parametrize(
    ("name", "method", "rtol", "atol"),
    [
        *[("ARENSTORF", method, 1e-11, 1e-11) for method in ("dopri8", "tsit5")],
        ("ARENSTORF", "adams", 1e-12, 1e-12),
        *[("HIRES", method, 1e-6, 1e-10) for method in ("rodas5", "kvaerno5")],
        *[("ROBER", method, 1e-6, 1e-20) for method in ("rodas5", "kvaerno5")],
        *[("VDPOL", method, 1e-6, 1e-8) for method in ("rodas5", "kvaerno5")],
    ],
)
def test_published_value(name, method, rtol, atol):
    problem = json.loads(REFERENCES.read_text())["problems"][name]
    y0, t = torch.tensor([problem["y0"]]), [problem["t0"], problem["t_end"]]
    with torch.no_grad():
        solution = odeflow.solve(field_of(problem), y0, t, method=method, rtol=rtol, atol=atol)
    expected = torch.tensor(problem["reference_y_end"])
    errors = (solution.ys[-1, 0] - expected).abs() / expected.abs().where(expected != 0, 1)
    assert errors.max() < 1e-5
