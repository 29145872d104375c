"""Time and peak memory of `odeflow fit` as a table gets more subjects, and as its series get longer.

    python -m benchmarks.series_scaling DATA [--copies 1 10] [--lengths 1000 10000]

Each size is a fresh process that reads the CSV file, trains the networks for 100 steps, fits and blends the
other members and saves the model. A larger PhysioNet repeats the stays under new ids. The long series are 30
simulated ones, with two cycles and a wandering level.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

STEPS = 100
SERIES = 30
STAYS = "--id RecordID --time Minutes --values Value --names Parameter --covariates Age,Gender,Height,ICUType"


def measure(table, flags):
    """Returns the seconds and the peak gigabytes of one run."""
    command = [sys.executable, "-m", "odeflow", "fit", str(table), *flags.split(), "--na=-1", "--quiet"]
    command += ["--steps", str(STEPS), "--out", f"{table}.model", "--overwrite"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("odeflow fit failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e9


def write_stays(data, copies, table):
    stays = pd.read_csv(data / "physionet2012/set-a_long.csv.gz", dtype={"Parameter": "category"})
    stays = stays[stays.Parameter != "RecordID"]
    for k in range(copies):
        renamed = stays.assign(RecordID=stays.RecordID + k * 10**6)
        renamed.to_csv(table, mode="a" if k else "w", header=not k, index=False)
    return copies * len(stays)


def write_long_series(length, table):
    rng = np.random.default_rng(0)
    day = np.arange(length)
    level, noise = rng.normal(size=(2, SERIES, length))
    y = 3 * np.sin(2 * np.pi * day / 365.25) + np.sin(2 * np.pi * day / 7) + level.cumsum(1) / 50 + noise / 2
    rows = {"id": np.repeat(range(SERIES), length), "day": np.tile(day, SERIES), "y": y.ravel().round(3)}
    pd.DataFrame(rows).to_csv(table, index=False)
    return y.size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds physionet2012/")
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--lengths", type=int, nargs="*", default=[1000, 10_000])
    arguments = parser.parse_args()
    cases = [("PhysioNet", partial(write_stays, arguments.data, k), STAYS) for k in arguments.copies]
    cases += [
        ("long series", partial(write_long_series, n), "--id id --time day --values y")
        for n in arguments.lengths
    ]
    print("table        rows        seconds  peak GB")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        for name, write, flags in cases:
            rows = write(table)
            seconds, peak = measure(table, flags)
            print(f"{name:<12} {rows:<11,} {seconds:<8.0f} {peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
