"""A progress bar on a terminal, and an occasional line in a log."""

import io
import sys
from typing import TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30.0


class _Lines(io.TextIOBase):
    """Gives each of tqdm's updates a line, where tqdm would write over the last one."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=self._stream, flush=True)
        return len(text)


def progress_bar(label: str | None, total: int, done: int = 0) -> tqdm:
    """Returns a counter of `total` steps on standard error. With no label it shows nothing."""
    if label is None or sys.stderr.isatty():
        return tqdm(desc=label, total=total, initial=done, disable=label is None, mininterval=0.5)
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        file=_Lines(sys.stderr),
        mininterval=_SECONDS_BETWEEN_LINES,
        maxinterval=2 * _SECONDS_BETWEEN_LINES,
        miniters=1,
        position=0,
        bar_format="{desc}: {n_fmt} of {total_fmt} after {elapsed}{postfix}",
    )
