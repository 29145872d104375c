"""Flags that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from odeflow.problem.errors import InputError

if TYPE_CHECKING:
    from odeflow.workflows.tables import TableFormat


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("expected names separated by commas")
    return names


NAME_LIST: dict[str, Any] = {"type": _names, "default": [], "action": "extend"}
TABLE_HELP = "a CSV, gzipped CSV, Parquet or xlsx file"


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {lowest}, not {text!r}")
        return int(text)

    return whole_number


def _separator(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError("expected one character, or the word tab or space")
    return text


def add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=summary)


def add_table_options(parser: argparse.ArgumentParser, series: bool = False) -> None:
    add = parser.add_argument_group("reading tables (needed only when a message asks)").add_argument
    add("--separator", type=_separator, metavar="CHAR", help="between cells: a character, tab or space")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark: . or ,")
    add("--header-row", type=at_least(1), metavar="N", help="the row that names the columns, from 1")
    add("--date-format", metavar="PATTERN", help="such as %%d/%%m/%%Y")
    add("--encoding", metavar="NAME", help="such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)")
    add("--sheet", metavar="NAME", help="the worksheet of an xlsx file")
    add("--na", action="append", default=[], metavar="TEXT", help="also means missing; may be repeated")
    if series:
        add("--time-unit", metavar="UNIT", help="of times that are plain numbers: s, min, h, days, ...")
        add("--lloq", metavar="LIMIT", help="what BLQ stands for: a number or a column")
        add("--id-case", choices=["merge", "keep"], help="whether P0 and p0 are one subject or two")


def table_format(arguments: argparse.Namespace) -> "TableFormat":
    from odeflow.workflows.tables import TableFormat

    given = vars(arguments)
    return TableFormat(**{name: given[name] for name in TableFormat.__dataclass_fields__ if name in given})


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    add("--steps", type=at_least(1), metavar="N", help="training steps (default: as the table needs)")
    add("--batch-size", type=at_least(1), metavar="N", help="examples in a step, over all processes")
    add("--seed", type=at_least(0), default=0, metavar="N", help="the same seed repeats the run (default: 0)")
    add("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    add("--resume", action="store_true", help="go on with an interrupted run of the same command")
    add("--overwrite", action="store_true", help="replace the model, or unfinished run, at --out")
    add("--quiet", action="store_true", help="show no progress bar")


def picked(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def fit_options(arguments: argparse.Namespace, *own: str) -> dict[str, Any]:
    """The command's `own` flags, and those for training and tables, as a workflow's `fit` takes them."""
    plain = picked(arguments, *own, "steps", "batch_size", "seed", "device", "out", "resume", "overwrite")
    return plain | {"progress": not arguments.quiet, "table_format": table_format(arguments)}


def is_first_process() -> bool:
    """Under `torchrun`, only that one reports."""
    return os.environ.get("RANK", "0") == "0"


def model_files(folder: Path) -> list[Path]:
    return [folder / "model.json", *folder.glob("*.safetensors")]


def check_output(out: Path, *inputs: Path | None) -> None:
    """Refuses, before any work, an output file that is a folder or one of the command's own inputs."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if out.is_file() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is also an input, and would be lost. Choose another --out.")
