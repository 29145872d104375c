"""Held-out forecasts on real records: `fit` with its defaults, beside simple baselines and a GRU.

    python -m benchmarks.series DATA [TABLE ...]

Test subjects play no part in fitting, stopping or calibration. Every subject of a small table is a test
subject once, in three folds; PhysioNet has one 80/20 split.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import series_gru
from odeflow.problem.errors import OdeflowWarning
from odeflow.workflows.series import fit
from odeflow.workflows.series.baselines import last_values, mean_curves

PHYSIONET_DESCRIPTORS = ["Age", "Gender", "Height", "ICUType"]


@dataclass
class Case:
    """A table, how to fit it, and which of a test subject's observations are its history."""

    file: str
    columns: dict
    is_history: Callable[[pd.DataFrame], pd.Series]
    folds: int = 3
    repeats: int = 3


def visit(observations):
    return observations.groupby("subject").time.rank(method="dense")


def first_half(observations):
    visits = visit(observations)
    return visits <= (visits.groupby(observations.subject).transform("max") // 2).clip(lower=1)


CASES = {
    "Theoph": Case(
        "timeseries/Theoph.csv",
        {"id": "Subject", "time": "Time", "values": ["conc"]},
        lambda observations: visit(observations) <= 4,
    ),
    "Phenobarb": Case(
        "timeseries/Phenobarb.csv",
        {
            "id": "Subject",
            "time": "time",
            "values": ["conc"],
            "dose": "dose",
            "covariates": ["Wt", "ApgarInd"],
        },
        lambda observations: visit(observations) <= 1,
    ),
    "warfarin": Case(
        "timeseries/warfarin.csv",
        {
            "id": "id",
            "time": "time",
            "values": ["dv"],
            "names": "dvid",
            "dose": "amt",
            "covariates": ["wt", "age", "sex"],
        },
        lambda observations: observations.time <= 36,
    ),
    "pbcseq": Case(
        "timeseries/pbcseq.csv",
        {
            "id": "id",
            "time": "day",
            "values": ["bili", "albumin", "protime", "platelet"],
            "covariates": ["age", "sex", "trt"],
        },
        first_half,
    ),
    "PhysioNet": Case(
        "physionet2012/set-a_long.csv.gz",
        {
            "id": "RecordID",
            "time": "Minutes",
            "values": ["Value"],
            "names": "Parameter",
            "covariates": PHYSIONET_DESCRIPTORS,
        },
        lambda observations: observations.time < 24 * 60,
        folds=5,
        repeats=1,
    ),
}


def read(data, case):
    table = pd.read_csv(data / case.file)
    if "Parameter" in table:
        table = table[(table.Parameter != "RecordID") & (table.Value != -1)]  # -1 means unknown
    return table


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
    return long[~long.variable.isin(columns.get("covariates", []))].sort_values(["subject", "time"])


def one_fold(table, case, tested, models, seed):
    """Returns the test subjects' later observations, with each method's forecast beside them."""
    columns = case.columns
    observations, is_test = observations_of(table, columns), table[columns["id"]].isin(tested)
    own, early = observations.subject.isin(tested).to_numpy(), case.is_history(observations).to_numpy()
    targets = observations[own & ~early]
    history = table[is_test].copy()
    history.loc[targets.index.unique(), columns["values"]] = np.nan  # doses and covariates stay
    at = targets[["subject", "time"]].set_axis([columns["id"], columns["time"]], axis=1)
    curve, last = mean_curves(observations[~own], targets), last_values(observations[own & early], targets)
    targets = targets.assign(**{"last value": np.where(np.isnan(last), curve, last), "mean curve": curve})
    for name, fitter in models.items():
        forecast = fitter(table[~is_test], **columns, seed=seed, progress=False).forecast(history, at=at)
        forecast = forecast.rename(columns={"id": "subject", "mean": name})
        targets = targets.merge(forecast, on=["subject", "time", "variable"], how="left", validate="m:1")
        assert targets[name].notna().all()
        targets[f"{name} covers"] = targets.value.between(targets.pop("lower"), targets.pop("upper"))
    return targets


def compare(table, case, models, seed=0):
    subjects = np.random.default_rng(seed).permutation(table[case.columns["id"]].unique())
    folds = [subjects[k :: case.folds] for k in range(case.repeats)]
    return pd.concat(one_fold(table, case, tested, models, seed) for tested in folds)


def summarise(scored, models):
    """RMSE in each variable's own units, and the share of values inside the 90% band."""
    methods, by_variable = [*models, "last value", "mean curve"], scored.groupby("variable")
    squares = scored[methods].sub(scored.value, axis=0) ** 2
    covers = [f"{name} covers" for name in models]
    summary = (squares.groupby(scored.variable).mean() ** 0.5).join(by_variable[covers].mean())
    summary.insert(0, "values", by_variable.size())
    if len(summary) > 1:
        relative = summary[methods].div(summary["mean curve"], axis=0).dropna().median()
        summary.loc["all (median ratio)"] = [len(scored), *relative, *scored[covers].mean()]
    return summary.astype({"values": int})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds timeseries/ and physionet2012/")
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", OdeflowWarning)  # PhysioNet's entry errors are known
    models = {"latent ODE": fit, "GRU": series_gru.fit}
    for name in arguments.tables or CASES:
        scored = compare(read(arguments.data, CASES[name]), CASES[name], models, arguments.seed)
        print(f"\n{name}: {scored.subject.nunique()} test subjects")
        print(summarise(scored, models).to_string(float_format="{:.4g}".format), flush=True)


if __name__ == "__main__":
    main()
