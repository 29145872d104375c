import json
import math

import pytest
import torch

from odeflow.cli import main
from odeflow.nn import CNF
from odeflow.paper.flows import experiment as flows
from odeflow.paper.flows import targets as flow_targets
from odeflow.paper.flows.planar import PlanarFlow


def test_the_planar_baseline_reports_its_jacobian():
    torch.manual_seed(0)
    flow, z = PlanarFlow(5).double(), torch.randn(4, 2).double()
    flow.u.data.mul_(30)
    jacobians = torch.func.jacrev(lambda z: flow(z)[0].sum(0))(z).transpose(0, 1)
    torch.testing.assert_close(flow(z)[1], jacobians.det().log())


def test_the_wave_has_its_closed_form_normaliser():
    exact = 0.4 * math.sqrt(2 * math.pi) * 8 * math.gamma(9 / 8)
    assert flow_targets.log_normalizer(flow_targets.wave) == pytest.approx(math.log(exact), abs=1e-5)


@pytest.mark.parametrize("name", flow_targets.CURVES)
def test_the_true_densities_are_those_of_the_data(name):
    torch.manual_seed(0)
    log_prob = flow_targets.true_log_prob(name, flow_targets.square_grid(4, 80).flatten(0, 1))
    assert log_prob.exp().sum() * 0.01 == pytest.approx(1, abs=1e-3)
    x = flow_targets.draw(name, torch.rand(3000), torch.randn(3000, 2))
    entropy = -(log_prob.exp() * log_prob).sum() * 0.01
    assert -flow_targets.true_log_prob(name, x).mean() == pytest.approx(float(entropy), abs=0.05)


def test_the_command_writes_results_and_pictures(tmp_path, monkeypatch):
    small = {"WIDTHS": (2,), "WIDEST": 2, "SAMPLES": 2000, "TEST_POINTS": 500, "TIMES": (0.0, 1.0)}
    small |= {"ENERGIES": {"ring": flow_targets.ring}, "CURVES": ["two moons"], "FULL": flows.Budget(2, 3)}
    for name, value in small.items():
        monkeypatch.setattr(flows, name, value)
    monkeypatch.setattr(CNF, "__init__", lambda *a, init=CNF.__init__: init(*a, backend="eager"))
    assert main(["paper", "flows", "--full", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["steps"] == {"cnf": 2, "planar": 3}
    assert all(kl["2"] > 0 for kl in results["density_matching_kl"]["ring"].values())
    moons = results["maximum_likelihood_nll"]["two moons"]
    assert moons["truth"] < min(moons["cnf"], moons["planar"])
    assert len(list(tmp_path.glob("*.png"))) == 4
