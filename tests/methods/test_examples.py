"""Short runs of the examples."""

import runpy
from pathlib import Path

import torch

import odeflow

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_robertson_rates_are_recovered():
    example = runpy.run_path(str(EXAMPLES / "robertson_rates.py"))
    torch.testing.assert_close(example["fit"](9), example["TRUE_RATES"], rtol=0.05, atol=0)


def test_lynx_hare_fits_a_simulated_table(tmp_path):
    def field(t, y):
        return y * torch.stack([0.55 - 0.028 * y[1], 0.024 * y[0] - 0.8])

    counts = odeflow.solve(field, torch.tensor([30.0, 4.0]), torch.arange(14)).ys
    rows = [f"{1900 + year}, {lynx:.3f}, {hare:.3f}" for year, (hare, lynx) in enumerate(counts.tolist())]
    (tmp_path / "pelts.csv").write_text("\n".join(["# Simulated", "Year, Lynx, Hare", *rows]))
    errors = runpy.run_path(str(EXAMPLES / "lynx_hare.py"))["main"](tmp_path / "pelts.csv", 40, 2)
    assert errors[-1] < counts.log().std(0).mean() / 3
