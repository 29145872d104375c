"""Doses act as doses: the closed forms against a solver, and forecasts for regimens that training lacked."""

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from odeflow.workflows.series import fit
from odeflow.workflows.series.exposure import Doses, lagged, remaining

TIMES = np.array([0.5, 1, 2, 4, 6, 8, 12, 24])
ROLES = {"id": "ID", "time": "TIME", "values": "DV", "steps": 5, "progress": False}
HEADER = ["TIME", "AMT", "RATE", "SS", "II", "CMT"]


def one_compartment(doses, at, volume=35.0, absorption=1.2, elimination=0.1):
    """Integrates doses (time, amount, duration, oral) one by one, which is slow and plain."""
    total = np.zeros(len(at))
    for start, amount, duration, oral in doses:
        into = np.array([0.7, 0] if oral else [0, 1]) * amount
        matrix = np.array([[-absorption, 0], [absorption, -elimination]])
        since = np.maximum(at - start, 0)
        state = 0 * into if duration else into
        for begin, end, flow in [
            (0, duration, into / (duration or 1)),
            (duration, since.max() + 1, 0 * into),
        ]:
            if end > begin:
                field = lambda t, y, flow=flow, matrix=matrix: matrix @ y + flow  # noqa: E731
                piece = solve_ivp(field, (begin, end), state, dense_output=True, rtol=1e-9, atol=1e-9)
                inside = (at >= start) & (since >= begin) & (since < end)
                total[inside] += piece.sol(since)[1, inside]
                state = piece.y[:, -1]
    return total / volume


def left(rows, at, rate=0.3):
    """What `remaining` makes of rows (time, amount, duration, interval, reset)."""
    time, amount, duration, interval, reset = np.array(rows, float).T[:, None]
    doses = Doses(time, 0 * time, amount, duration, interval, reset)
    return remaining(doses, doses.of_kind(0), np.array([[rate]]), at[None])[0, :, 0]


@pytest.mark.parametrize(
    ("rows", "written_out"),
    [
        ([(1, 5, 0, 0, 0), (2, 3, 4, 0, 0), (3, 2, 1, 0, 0)], [(1, 5, 0), (2, 3, 4), (3, 2, 1)]),
        ([(0, 9, 0, 0, 0), (0.2, 5, 0, 8, 1)], [(0.2 - 8 * k, 5, 0) for k in range(9)]),
        ([(0, 9, 0, 0, 0), (0.2, 5, 3, 8, 0)], [(0, 9, 0), *((0.2 - 8 * k, 5, 3) for k in range(9))]),
    ],
    ids=["boluses and infusions", "a steady state that resets", "infusions at a steady state that adds"],
)
def test_the_closed_form_is_the_solver_s(rows, written_out):
    expected = one_compartment([(*dose, False) for dose in written_out], TIMES, volume=1, elimination=0.3)
    np.testing.assert_allclose(left(rows, TIMES), expected, rtol=1e-4)


def test_a_lag_follows_a_held_input():
    found = lagged(np.array([0.0, 1, 3]), np.array([2.0, 5, -1]), np.array([0.5]), np.array([-1.0, 2, 4]))
    at_three = 5 - 3 * np.exp(-1)
    np.testing.assert_allclose(
        found, [[2, 2], [5, 5 - 3 * np.exp(-0.5)], [-1, -1 + (at_three + 1) * np.exp(-0.5)]]
    )


def study(regimens, seed=0, bend=0.0):
    """24 subjects who take the regimens in turn. `bend` lets the share absorbed fall with the dose."""
    rng = np.random.default_rng(seed)
    rows = []
    for subject in range(24):
        amount, oral = regimens[subject % len(regimens)]
        volume, absorption, elimination = np.array([35, 1.2, 0.1]) * rng.lognormal(0, 0.1, 3)
        decay = np.exp(-elimination * TIMES)
        shape = (
            0.7 * absorption / (absorption - elimination) * (decay - np.exp(-absorption * TIMES))
            if oral
            else decay
        )
        conc = amount * (amount / 100) ** -bend / volume * shape * rng.lognormal(0, 0.08, len(TIMES))
        rows += [
            (subject, 0, amount, np.nan, 2 - oral),
            *((subject, t, 0, c, 2) for t, c in zip(TIMES, conc, strict=True)),
        ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "CMT"])


@pytest.fixture(scope="module")
def one_dose():
    return fit(study([(100, True)]), **ROLES)


def forecast(model, doses, at, **columns):
    history = pd.DataFrame(doses, columns=HEADER).assign(**{"ID": 0, "DV": np.nan} | columns)
    return model.forecast(history, at=pd.DataFrame({"ID": 0, "TIME": at}))


AT = np.array([2.0, 8, 14, 20, 24])
REGIMENS = {
    "doubled": ([(0, 200, 0, 0, 0, 1)], [(0, 200, 0, True)]),
    "a tenth": ([(0, 10, 0, 0, 0, 1)], [(0, 10, 0, True)]),
    "repeated": ([(t, 100, 0, 0, 0, 1) for t in (0, 6, 12, 18)], [(t, 100, 0, True) for t in (0, 6, 12, 18)]),
    "late": ([(12, 100, 0, 0, 0, 1)], [(12, 100, 0, True)]),
    "infused": ([(0, 100, 10, 0, 0, 1)], [(0, 100, 10, True)]),
    "steady": ([(0, 100, 0, 1, 12, 1)], [(-12 * k, 100, 0, True) for k in range(8)]),
}


@pytest.mark.parametrize(("doses", "truth"), REGIMENS.values(), ids=REGIMENS)
def test_a_drug_seen_at_one_dose_adds_up(one_dose, doses, truth):
    found = forecast(one_dose, doses, AT)
    np.testing.assert_allclose(found["mean"], one_compartment(truth, AT), rtol=0.15)


@pytest.mark.parametrize("regimen", ["doubled", "a tenth", "repeated", "steady"])
def test_the_band_widens_for_a_new_regimen(one_dose, regimen):
    usual = forecast(one_dose, [(0, 100, 0, 0, 0, 1)], [8.0])
    new = forecast(one_dose, REGIMENS[regimen][0], [8.0])
    assert (new.upper / new.lower).item() > 1.08 * (usual.upper / usual.lower).item()


def test_with_no_dose_there_is_no_drug(one_dose):
    found = forecast(one_dose, [(0, 0, 0, 0, 0, 1)], AT)
    assert (found[["mean", "lower"]] == 0).all(axis=None)
    assert (found.upper < 0.1).all()


@pytest.mark.parametrize("amount", [10, 100, 1000])
def test_an_absorbed_dose_starts_from_nothing(one_dose, amount):
    assert forecast(one_dose, [(0, amount, 0, 0, 0, 1)], [0.0])["mean"].item() == 0


def test_drug_that_was_measured_before_any_dose_is_eliminated(one_dose):
    found = forecast(one_dose, [(0, 0, 0, 0, 0, 2)], AT, DV=1.5)
    np.testing.assert_allclose(found["mean"], 1.5 * np.exp(-0.1 * AT), rtol=0.2)


def test_each_route_has_its_own_response():
    model = fit(study([(100, True), (100, False)]), **ROLES)
    at = np.array([0.3, 4, 12.1, 14])
    found = forecast(model, [(0, 100, 0, 0, 0, 1), (12, 50, 0, 0, 0, 2)], at)
    np.testing.assert_allclose(
        found["mean"][1:], one_compartment([(0, 100, 0, True), (12, 50, 0, False)], at[1:]), rtol=0.1
    )
    assert found["mean"][0] < 0.5 * forecast(model, [(0, 100, 0, 0, 0, 2)], at[:1])["mean"].item()


def test_doses_do_not_add_up_if_the_data_show_that():
    model = fit(study([(25, True), (100, True), (400, True)], bend=0.5), **ROLES)
    low, high = (forecast(model, [(0, amount, 0, 0, 0, 1)], [4.0])["mean"].item() for amount in (50, 200))
    assert high / low == pytest.approx(2, rel=0.1)


def test_without_a_dose_an_effect_stays_at_its_baseline():
    table = study([(50, True), (200, True)])
    table["DV"] = 120 - 30 * table.DV / (2 + table.DV) + np.random.default_rng(1).normal(size=len(table))
    table = pd.concat([table[table.AMT > 0].assign(AMT=0, DV=120.0, CMT=2, TIME=-0.5), table])
    found = forecast(fit(table, **ROLES), [(0, 0, 0, 0, 0, 1)], AT)
    np.testing.assert_allclose(found["mean"], 120, atol=2)
