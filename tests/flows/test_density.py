import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from odeflow.cli import main
from odeflow.workflows.density import Density, fit, fitting, stages
from odeflow.workflows.density.mixture import Mixture, standard_normal
from odeflow.workflows.density.model import build_flow
from odeflow.workflows.density.split import Split
from odeflow.workflows.training.loop import Plan

STORED = Path(__file__).parent / "stored"


def table(n, seed=0):
    """Two clusters of `length`, and a `mass` on another scale that depends on it."""
    rng = np.random.default_rng(seed)
    length = 20 + 6 * rng.integers(2, size=n) + rng.normal(size=n)
    mass = 1000 * (5 + np.sin(length) + 0.3 * rng.normal(size=n))
    return pd.DataFrame({"length": length.round(1), "mass": mass.round()})


def true_log_prob(frame):
    length = np.logaddexp(*(-0.5 * (frame["length"] - centre) ** 2 for centre in (20, 26)))
    mass = -0.5 * ((frame["mass"] / 1000 - 5 - np.sin(frame["length"])) / 0.3) ** 2
    return length + mass - np.log(2 * 2 * np.pi * 300)


def run(*arguments):
    return main(["density", *map(str, arguments)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("density")
    table(1200).to_csv(root / "train.csv", index=False)
    assert run("fit", root / "train.csv", "--out", root / "model", "--steps", 200, "--quiet") == 0
    return root / "model"


def test_scores_are_near_the_true_density_in_the_tables_units(folder):
    model, test = Density.load(folder), table(1000, seed=1)
    assert -0.03 < (true_log_prob(test) - model.score(test)["log_prob"]).mean() < 0.12
    assert model.training["nll"]["flow"] < model.training["nll"]["normalizer"] - 0.15
    assert (folder / "samples.png").read_bytes().startswith(b"\x89PNG")


def test_the_flow_and_the_mixtures_each_earn_their_place(monkeypatch):
    """Six columns curve around two hidden ones, of which one has two clusters."""
    monkeypatch.setattr(fitting, "data_against_samples", lambda *_: None)
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(1600, 2)) * [0.15, 1] + rng.integers(2, size=(1600, 1)) * [2, 0]
    rows = np.sin(hidden @ rng.normal(size=(2, 6))) + 0.05 * rng.normal(size=(1600, 6))
    model = fit(pd.DataFrame(rows[:800]).add_prefix("x"), steps=50, batch_size=128, progress=False)
    without_mixtures = replace(model, base=standard_normal(6), entries=torch.zeros(1))
    without_flow = replace(without_mixtures, flow=build_flow(6, model.hidden))
    stages.feed_mixtures(without_flow, Split.of(rows[:800], model.grids, 0), 0)
    whole, *parts = (
        density.log_prob(rows[800:]).mean() for density in (model, without_flow, without_mixtures)
    )
    assert whole > max(parts) + 0.02


def test_samples_follow_the_density_wherever_a_component_enters(folder):
    centres = torch.tensor([[1.0, 0.0], [-0.5, 1.0], [0.0, -1.0]])
    base = Mixture(torch.tensor([0.2, 0.3, 0.5]).log(), centres, 3 * torch.eye(2).repeat(3, 1, 1))
    model = replace(Density.load(folder), base=base, entries=torch.tensor([0.0, 0.5, 1.0]))
    grid = np.stack(np.meshgrid(np.linspace(14, 32, 91), np.linspace(2000, 8000, 61)), -1).reshape(-1, 2)
    log_prob = model.log_prob(grid)
    drawn = model.sample(3000, raw=True).to_numpy()
    assert model.log_prob(drawn).mean() == pytest.approx(np.average(log_prob, 0, np.exp(log_prob)), abs=0.07)
    assert drawn[:500].mean(0) == pytest.approx(np.average(grid, 0, np.exp(log_prob)), rel=0.02)


def test_the_density_integrates_to_one(folder):
    length, mass = np.linspace(14, 32, 181), np.linspace(2000, 8000, 121)
    grid = np.stack(np.meshgrid(length, mass), -1).reshape(-1, 2)
    assert np.exp(Density.load(folder).log_prob(grid)).sum() * 0.1 * 50 == pytest.approx(1, abs=3e-3)


def test_score_keeps_the_table_and_copes_with_gaps_and_outliers(folder, tmp_path, capsys):
    source, out = tmp_path / "new.csv", tmp_path / "scores.csv"
    source.write_text("tag;MASS;length\n007;5900;20,0\n=1+1;;26\nfar;-1e90;1e90\nodd;4000;20\n")
    assert run("score", folder, source, "--out", out) == 0
    assert "1 of 4 rows have missing cells, in 'mass' (1)" in capsys.readouterr().err
    scored = pd.read_csv(out, dtype={"tag": str})
    assert list(scored.columns) == ["tag", "MASS", "length", "log_prob"]
    assert scored["tag"].tolist() == ["007", "'=1+1", "far", "odd"]
    usual, gap, far, odd = scored["log_prob"]
    assert np.isnan(gap) and -np.inf < far < odd < usual - 3
    assert Density.load(folder).log_prob([[20, 5900]])[0] == pytest.approx(usual, abs=1e-3)


def test_samples_look_like_the_data_and_follow_the_seed(folder, tmp_path):
    assert run("sample", folder, "-n", 1500, "--out", tmp_path / "new.csv") == 0
    drawn, model = pd.read_csv(tmp_path / "new.csv"), Density.load(folder)
    assert drawn.shape == (1500, 2) and drawn.equals(drawn.round({"length": 1, "mass": 0}))
    assert true_log_prob(drawn).median() == pytest.approx(true_log_prob(table(1500)).median(), abs=0.2)
    assert model.sample(5, seed=1).equals(model.sample(5, seed=1))
    assert not model.sample(5, seed=1).equals(model.sample(5, seed=2))


def test_samples_stay_near_the_range_and_keep_their_sign(monkeypatch):
    monkeypatch.setattr(fitting, "data_against_samples", lambda *_: None)
    cost = np.random.default_rng(0).lognormal(4, 1.5, 100).round()
    model = fit(pd.DataFrame({"cost": cost}), steps=1, base="normal", progress=False)
    drawn, raw = (model.sample(2000, raw=raw)["cost"] for raw in (False, True))
    assert drawn.dtype == np.int64
    assert raw.min() < cost.min() <= drawn.min() and drawn.max() <= 1.1 * cost.max() + 1 < raw.max()


def test_samples_respect_a_bound_at_which_the_data_pile_up(monkeypatch):
    monkeypatch.setattr(fitting, "data_against_samples", lambda *_: None)
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"saturation": rng.normal(97, 3, 400).clip(max=100).round()})
    data["score"] = 30 * rng.beta(5, 0.7, 400)
    drawn = fit(data, steps=1, progress=False).sample(3000)
    assert drawn["saturation"].max() == 100 and drawn["score"].max() <= 30
    assert (drawn["saturation"] == 100).mean() == pytest.approx((data["saturation"] == 100).mean(), abs=0.04)


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_row_that_is_too_stiff_leaves_the_others_their_gradient(folder, backend):
    flow = stages._for_training(Density.load(folder).flow, Plan(1, 1))
    flow.options["backend"] = backend
    u = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
    stages.finite_losses(flow, u)
    attempts = flow.stats.accepted + flow.stats.rejected
    flow.options["max_steps"] = int(attempts.median())
    easy = attempts <= attempts.median()
    assert not easy.all()
    losses, expected = (stages.finite_losses(flow, rows).sum() for rows in (u, u[easy]))
    found, wanted = (torch.autograd.grad(loss, list(flow.parameters())) for loss in (losses, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_mistakes_get_one_line(folder, tmp_path, capsys):
    source, out = tmp_path / "new.csv", tmp_path / "out.csv"
    for text, arguments, message in [
        ("length\n1\n", ["score", folder, source, "--out", out], "no column 'mass'"),
        ("length,mass\n1,heavy\n", ["score", folder, source, "--out", out], "row 2, column 'mass'"),
        ("length,mass,log_prob\n1,2,3\n", ["score", folder, source, "--out", out], "already has"),
        ("length,mass\n1,2\n", ["score", folder, source, "--out", source], "also an input"),
        ("length,mass\n1,2\n", ["fit", source, "--out", folder], "--overwrite"),
        ("", ["sample", folder, "-n", 10**9, "--out", out], "Ask for 1 to"),
        ("", ["sample", tmp_path, "-n", 1, "--out", out], "not a model folder"),
    ]:
        source.write_text(text)
        assert run(*arguments) == 1
        said = capsys.readouterr().err
        assert message in said and said.count("\n") == 1 and not out.exists()


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    options = {"steps": 20, "base": "normal", "progress": False}
    data, out = table(200), tmp_path / "model"
    monkeypatch.setattr(fitting, "data_against_samples", lambda *_: None)
    whole, loss, calls = fit(data, **options), stages.likelihood_loss, []

    def interrupted(*arguments, **named):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return loss(*arguments, **named)

    monkeypatch.setattr(stages, "likelihood_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(data, out=out, **options)
    fit(data, out=out, resume=True, **options)
    assert len(calls) < 25 and list(tmp_path.iterdir()) == [out]
    assert Density.load(out).training == whole.training


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"only": x},
        lambda x: {"a": x, "twice": 2 * x, "flag": (x > 1) * 1.0, "cost": x.clip(0) * 1e9},
        lambda x: {"tiny": x * 1e-30, "offset": 1.7e12 + (100 * x**3).round(), "wild": np.r_[x[1:], 1e50]},
    ],
    ids=["one column", "dependent columns and atoms", "extreme scales"],
)
def test_awkward_tables_give_finite_scores_and_samples(make, monkeypatch):
    monkeypatch.setattr(fitting, "data_against_samples", lambda *_: None)
    data = pd.DataFrame(make(np.random.default_rng(0).normal(size=60)))
    model = fit(data, steps=3, progress=False)
    assert np.isfinite(model.score(data)["log_prob"]).all()
    medians = model.sample(200).median()
    assert ((data.quantile(0.1) <= medians + 0.1 * data.std()) & (medians <= data.quantile(0.9))).all()


@pytest.mark.parametrize(("name", "scores"), [("density-v1", "expected"), ("density-v2", "expected-v2")])
def test_a_stored_model_still_opens_and_scores_as_it_did(name, scores):
    expected = json.loads((STORED / f"{scores}.json").read_text())
    found = Density.load(STORED / name).log_prob(expected["rows"])
    np.testing.assert_allclose(found, expected["log_prob"], rtol=1e-4)
