import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from odeflow import OdeflowWarning
from odeflow.problem.errors import TableError
from odeflow.workflows.density.bounds import sample_limits
from odeflow.workflows.density.columns import split_rows, training_values
from odeflow.workflows.density.mixture import best_shares, fit_mixture
from odeflow.workflows.density.normalizer import Normalizer
from odeflow.workflows.density.rounding import Grid, find_grid
from odeflow.workflows.tables import read_table

X = np.random.default_rng(0).normal(size=2000)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (X.round(2), 0.01),
        (X[:30].round(2), 0.01),
        ((3 * X).round() * 250 + 1.7e9, 250),
        ((3 * X).round() + 0.5, 1),
        ((9 * X).round() / 3, 1 / 3),
        ((X > 2.6) * 1.0, 1),
        (np.repeat([0.0, 1, 2], [50, 2, 48]), 1),
        (np.r_[(5 * X).round(), (5 * X[:60]).round(1)], 1),
        (X.round(1).astype("f4").astype(float), 0.1),
        (X, 0),
    ],
)
def test_the_rounding_is_found(values, step):
    assert find_grid(values).step == pytest.approx(step, rel=1e-6)


def test_an_atom_among_unrounded_values_gets_a_width():
    assert 0 < find_grid(X.clip(0)).step < 0.01


def test_snapping_writes_short_numbers_on_the_grid():
    assert Grid(0.1, 0.2).snap(np.array([0.31, -0.04, 7.66])).tolist() == [0.3, 0.0, 7.7]
    assert Grid(1.0, 0.5).snap(np.array([1.4])).tolist() == [1.5]


def test_the_normaliser_is_a_bijection_with_the_jacobian_that_it_reports():
    z = np.random.default_rng(1).normal(size=(1500, 3))
    rows = np.stack([np.exp(z[:, 0]), 1e4 * np.exp(z[:, 0] + 0.01 * z[:, 1]), z[:, 2] + 4 * (z[:, 2] > 0)], 1)
    normalizer = Normalizer.fit(rows, np.arange(len(rows)) % 5)
    u = normalizer.forward(rows)[0]
    np.testing.assert_allclose(np.cov(u.T), np.eye(3), atol=0.12)
    x = np.r_[rows[:20], [[-5, 3e5, 40], [90, -1, -40]]]
    u, log_det = normalizer.forward(x)
    np.testing.assert_allclose(normalizer.inverse(u), x, rtol=1e-6)
    columns = [
        normalizer.forward(x + h)[0] - normalizer.forward(x - h)[0] for h in 1e-7 * np.diag([1, 1e4, 1])
    ]
    np.testing.assert_allclose(
        log_det, np.linalg.slogdet(np.stack(columns, 2) / 2e-7)[1] - np.log(1e4), atol=1e-3
    )
    far, log_det = normalizer.forward(np.array([[1e100, -1e100, 1e100]]))
    assert np.abs(far).max() < 50 and np.isfinite(log_det).all()


def test_a_mixture_is_used_only_for_clusters_and_is_the_density_of_its_samples():
    torch.manual_seed(0)
    z = torch.randn(500, 2)
    assert len(fit_mixture(z[:300], z[300:]).centres) == 1
    z = z @ torch.tensor([[0.1, 0.2], [0.0, 0.05]]) + torch.randint(2, (500, 1))
    mixture = fit_mixture(z[:300], z[300:])
    normals = MultivariateNormal(mixture.centres, precision_matrix=mixture.factors @ mixture.factors.mT)
    reference = MixtureSameFamily(Categorical(logits=mixture.log_weights), normals)
    torch.testing.assert_close(mixture.log_prob(z), reference.log_prob(z), rtol=0, atol=1e-3)
    entropy = np.log(2 * np.pi * np.e * 0.005 * 2)
    assert -mixture.log_prob(z[300:]).mean() == pytest.approx(entropy, abs=0.3)
    drawn, wanted = (reference.log_prob(x).mean() for x in (mixture.sample(3000), reference.sample((3000,))))
    assert drawn == pytest.approx(float(wanted), abs=0.15)


def test_a_blend_finds_the_shares_that_made_its_rows():
    torch.manual_seed(0)
    rows = torch.randn(4000) + 3 * (torch.rand(4000) < 0.3)
    log_probs = torch.stack([-((rows - centre) ** 2) / 2 for centre in (0, 3, 50)])
    assert best_shares(log_probs) == pytest.approx([0.7, 0.3, 0], abs=0.02)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("make", "bound"),
    [
        (lambda rng: rng.normal(60, 10, 1000).clip(max=85), 85),
        (lambda rng: rng.uniform(20, 37.5, 1000), 37.5),
        (lambda rng: rng.integers(1, 8, 1000) * 1.0, 7),
        (lambda rng: 47 - rng.exponential(3, 1000), 47),
        (lambda rng: rng.normal(60, 10, 1000).round().clip(max=69.6), 69.6),
    ],
    ids=["a ceiling that few reach", "a flat density", "ratings", "a rising density", "off the grid"],
)
def test_limits_stop_where_the_data_pile_up(make, bound, sign):
    values = sign * make(np.random.default_rng(0))
    grid = find_grid(values)
    limit = grid.snap(np.ravel(sample_limits(values[:, None], [grid])))[max(sign, 0)]
    assert bound - 0.7 < sign * limit <= bound


@pytest.mark.parametrize(("centre", "is_open"), [(170, True), (62, False)])
def test_a_thin_tail_is_open_unless_it_would_pass_100(centre, is_open):
    values = np.random.default_rng(0).normal(centre, 12, (1000, 1))
    (low,), (high,) = sample_limits(values, [Grid(0.0)])
    assert low < values.min() and (high > values.max() if is_open else high == values.max() < 100)


def test_copies_of_a_row_stay_on_one_side():
    values = np.tile(X[:200].reshape(100, 2), (3, 1))
    held = split_rows(values, 0.1, 1000, np.random.default_rng(0)).reshape(3, 100)
    assert (held == held[0]).all() and held[0].sum() == 10


def test_everything_that_is_left_out_is_named():
    frame = pd.DataFrame({"a": X[:40], "b": X[40:80], "kind": "x", "one": 1.0, "void": np.nan})
    frame = frame.assign(rownames=np.arange(40)[::-1] * 3, n=np.arange(40), rare=[1, 2] + [np.nan] * 38)
    frame.loc[[3, 5], "b"] = np.nan
    with pytest.warns(OdeflowWarning) as caught:
        names, values = training_values(read_table(frame), [])
    assert names == ["a", "b"] and len(values) == 38
    said = "\n".join(str(warning.message) for warning in caught)
    for part in ("'kind': text", "'one': constant", "'void': empty", "'rownames', 'n': a row counter"):
        assert part in said
    assert "'rare': mostly empty" in said and "2 of 40 rows have missing cells, in 'b' (2)" in said
    assert training_values(read_table(frame), ["N", "a"])[0] == ["n", "a"]


def test_too_little_is_refused():
    with pytest.raises(TableError, match="3 distinct complete rows"):
        training_values(read_table(pd.DataFrame({"a": [1.5, 2, 4] * 20})), [])
    with pytest.warns(OdeflowWarning), pytest.raises(TableError, match="0 usable columns"):
        training_values(read_table(pd.DataFrame({"a": ["x", "y"]})), [])
