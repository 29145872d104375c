"""Forecasts of `fit` with its defaults, beside an analyst's baselines.

    python -m benchmarks.series DATA [CASE ...]

What is tested plays no part in `fit`. Every subject of a small table is tested once, in three folds.
PhysioNet has one 80/20 split, and a single series keeps back its last fifth. The best baseline is picked
with hindsight.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.series_tables import CASES, SINGLE
from odeflow.problem.errors import OdeflowWarning
from odeflow.workflows.series import baselines, fit

TANK_HISTORY = 50
REGIMENS = {"none": [], "doubled": [(0, 200)], "repeated": [(t, 100) for t in (0, 6, 12, 18)]}


def observations_of(table, columns):
    """The measurements as subject, time, variable and value, indexed by their row of the table."""
    if "evid" in table:
        table = table[table.evid == 0]
    keys = [columns["id"], columns["time"]]
    if "names" in columns:
        long = table[[*keys, columns["names"], *columns["values"]]]
    else:
        long = table.melt(keys, columns["values"], ignore_index=False)
    long = long.set_axis(["subject", "time", "variable", "value"], axis=1).dropna().astype({"time": float})
    return long[~long.variable.isin(columns["covariates"])].sort_values(["subject", "time"])


def covariates_of(table, columns):
    """A row for each subject, in the order of their sorted ids."""
    own = table.groupby(columns["id"])[[name for name in columns["covariates"] if name in table]].first()
    for name in set(columns["covariates"]) - set(table):
        own[name] = (
            table[table[columns["names"]] == name].groupby(columns["id"])[columns["values"][0]].first()
        )
    numbers = pd.get_dummies(own.assign(none=0)).astype(float)
    return ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy()


def with_baselines(table, columns, training, history, targets):
    ids = pd.Index(np.sort(table[columns["id"]].unique()))
    covariates = covariates_of(table, columns)
    for variable, own in targets.groupby("variable"):
        parts = [part[part.variable == variable] for part in (training, history, own)]
        parts = [part.assign(subject=ids.get_indexer(part.subject)) for part in parts]
        yield own.assign(**baselines.Population.fit(parts[0], covariates).forecast(*parts[1:], covariates))


def timed_fit(table, **options):
    start = time.perf_counter()
    return fit(table, **options, progress=False), time.perf_counter() - start


def one_fold(table, case, tested, seed):
    """Returns the test subjects' later observations, with each method's forecast beside them."""
    columns = case.columns
    observations = observations_of(table, columns)
    is_test = table[columns["id"]].isin(tested)
    own = observations.subject.isin(tested).to_numpy()
    early = case.is_history(observations).to_numpy()
    targets = observations[own & ~early]
    history = table[is_test].copy()
    history[columns["values"]] = history[columns["values"]].astype(float)
    history.loc[targets.index.unique(), columns["values"]] = np.nan  # doses and covariates stay
    at = targets[["subject", "time"]].set_axis([columns["id"], columns["time"]], axis=1)
    model, seconds = timed_fit(table[~is_test], **columns, seed=seed)
    forecast = model.forecast(history, at=at).rename(columns={"id": "subject"})
    scored = pd.concat(with_baselines(table, columns, observations[~own], observations[own & early], targets))
    return scored.merge(forecast, on=["subject", "time", "variable"], how="left", validate="m:1").assign(
        seconds=seconds
    )


def many_subjects(data, case, seed):
    table = case.read(data)
    subjects = np.random.default_rng(seed).permutation(np.asarray(table[case.columns["id"]].unique()))
    return pd.concat(one_fold(table, case, subjects[k :: case.folds], seed) for k in range(case.repeats))


def one_series(table, seed):
    history, future = table[: 4 * len(table) // 5], table[4 * len(table) // 5 :]
    model, seconds = timed_fit(history, time="time", values="value", seed=seed)
    forecast = model.forecast(history, at=future[["time"]])
    return forecast.assign(value=future.value.to_numpy(), seconds=seconds, **baselines.alone(history, future))


def tanks(data, seed):
    table = pd.read_csv(data / "driven/cascaded_tanks.csv")
    seen, new = (
        pd.DataFrame({"time": 4 * table.index, "u": table[f"u{part}"], "y": table[f"y{part}"]})
        for part in ("Est", "Val")
    )
    model, seconds = timed_fit(seen, time="time", values="y", inputs="u", seed=seed)
    history, future = new[:TANK_HISTORY], new[TANK_HISTORY:]
    forecast = model.forecast(history, at=future[["time", "u"]])
    return forecast.assign(value=future.y.to_numpy(), seconds=seconds, last_value=history.y.iloc[-1])


def oral_drug(time, doses, rng, subjects):
    """One compartment, with volumes and rates of absorption and elimination that vary by a fifth."""
    volume, absorption, elimination = (x * rng.lognormal(0, 0.2, (subjects, 1)) for x in (35, 1.2, 0.1))
    conc = np.zeros((subjects, len(time)))
    for given, amount in doses:
        since = np.maximum(time - given, 0)
        decay = np.exp(-elimination * since) - np.exp(-absorption * since)
        conc += amount / volume * absorption / (absorption - elimination) * decay
    return conc


def regimens(seed):
    """A drug seen only after 100 mg once. Returns each regimen's largest error, relative to the true mean."""
    rng = np.random.default_rng(seed)
    times = np.array([0.5, 1, 2, 4, 6, 8, 12, 24])
    conc = oral_drug(times, [(0, 100)], rng, 40) * rng.lognormal(0, 0.1, (40, len(times)))
    samples = pd.DataFrame(
        {"id": np.repeat(range(40), len(times)), "time": np.tile(times, 40), "conc": conc.ravel()}
    )
    table = pd.concat([pd.DataFrame({"id": range(40), "time": 0, "dose": 100}), samples])
    model, _ = timed_fit(table, id="id", time="time", values="conc", dose="dose", seed=seed)
    at = pd.DataFrame({"id": 0, "time": [2.0, 8, 14, 20, 24]})
    errors = {}
    for name, doses in REGIMENS.items():
        history = pd.DataFrame(doses or [(0, 0)], columns=["time", "dose"]).assign(id=0, conc=np.nan)
        truth = oral_drug(at.time.to_numpy(), doses, rng, 100_000).mean(0)
        misses = model.forecast(history, at=at)["mean"] - truth
        errors[name] = (misses.abs() / (truth if doses else conc.mean())).max()
    return errors


def summarise(scored):
    """For each variable, RMSE in its own units, the share of values in the 90% band, and the slowest fit."""
    assert scored["mean"].notna().all()
    rivals = [name for name in baselines.LABELS if name in scored]
    by_variable = scored.groupby("variable")
    squares = scored[["mean", *rivals]].sub(scored.value, axis=0) ** 2
    errors = (squares.groupby(scored.variable).mean() ** 0.5).rename(columns={"mean": "odeflow"})
    return errors.assign(
        ratio=errors.odeflow / errors[rivals].min(axis=1),
        values=by_variable.size(),
        coverage=scored.value.between(scored.lower, scored.upper).groupby(scored.variable).mean(),
        seconds=by_variable.seconds.max(),
    )


def geometric_mean(ratios):
    """A constant variable has no ratio."""
    return np.exp(np.log(ratios[np.isfinite(ratios) & (ratios > 0)]).mean())


def pooled(summary):
    return np.average(summary.coverage, weights=summary["values"])


def overall(summaries):
    """A table's ratio is the geometric mean of its variables'."""
    ratios = pd.Series({name: geometric_mean(summary.ratio) for name, summary in summaries.items()})
    print(f"\nRatios to the best baseline: {ratios.round(3).to_dict()}")
    print(f"Their geometric mean is {geometric_mean(ratios):.3f}, and the worst {ratios.max():.3f}.")
    small = [summary for name, summary in summaries.items() if name != "PhysioNet"]
    if small:
        print(f"Coverage over the small tables is {pooled(pd.concat(small)):.1%}.")
    if "PhysioNet" in summaries:
        stays = summaries["PhysioNet"]
        median = (stays.odeflow / stays.mean_curve).median()
        print(
            f"On PhysioNet it is {pooled(stays):.1%}, and the median ratio to the mean curve is {median:.3f}."
        )


def main():
    names = [*CASES, *SINGLE, "regimens", "tanks"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", type=Path, help="the folder that holds timeseries/, driven/ and physionet2012/"
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, seed = arguments.data, arguments.seed
    warnings.simplefilter("ignore", OdeflowWarning)  # PhysioNet's entry errors are known
    summaries = {}
    for name in arguments.cases or names:
        if name == "regimens":
            print(
                "\nregimens:",
                ", ".join(f"{k} {error:.1%}" for k, error in regimens(seed).items()),
                flush=True,
            )
            continue
        if name in CASES:
            summary = summaries[name] = summarise(many_subjects(data, CASES[name], seed))
        else:
            summary = summarise(one_series(SINGLE[name](data), seed) if name in SINGLE else tanks(data, seed))
        print(f"\n{name}\n{summary.rename_axis(None).to_string(float_format='{:.4g}'.format)}", flush=True)
    if summaries:
        overall(summaries)


if __name__ == "__main__":
    main()
