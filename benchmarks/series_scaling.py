"""Time and peak memory of one epoch of `odeflow fit` on PhysioNet, and on ten times its rows.

    python -m benchmarks.series_scaling DATA [--copies 1 10]

Each size is a fresh process that reads the CSV file, trains for one pass over its stays, scores the held-out
ones and saves the model. A larger table repeats the stays under new ids.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

BATCH = 64
COLUMNS = (
    "--id RecordID --time Minutes --values Value --names Parameter --covariates Age,Gender,Height,ICUType"
)


def measure(table, steps):
    """Returns the seconds, CPU seconds and peak gigabytes of one run."""
    command = [sys.executable, "-m", "odeflow", "fit", str(table), *COLUMNS.split(), "--na=-1", "--quiet"]
    command += ["--steps", str(steps), "--batch-size", str(BATCH), "--out", f"{table}.model", "--overwrite"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("odeflow fit failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds physionet2012/")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    stays = pd.read_csv(arguments.data / "physionet2012/set-a_long.csv.gz", dtype={"Parameter": "category"})
    stays = stays[stays.Parameter != "RecordID"]
    print("rows        steps  seconds  CPU seconds  peak GB")
    with tempfile.TemporaryDirectory() as folder:
        for copies in arguments.copies:
            table = Path(folder) / f"{copies}.csv"
            for k in range(copies):
                renamed = stays.assign(RecordID=stays.RecordID + k * 10**6)
                renamed.to_csv(table, mode="a" if k else "w", header=not k, index=False)
            steps = -(-copies * stays.RecordID.nunique() // BATCH)
            seconds, cpu, peak = measure(table, steps)
            print(
                f"{copies * len(stays):<11,} {steps:<6} {seconds:<8.0f} {cpu:<12.0f} {peak:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
