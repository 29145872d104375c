"""Says where each field runs, and why: to the logger "odeflow", which ODEFLOW_LOG=1 turns on."""

import logging
import os
from functools import lru_cache

from odeflow.field.tracing.outline import name_of
from odeflow.problem.problem import Problem

_LOG = logging.getLogger("odeflow")
if os.environ.get("ODEFLOW_LOG", "0") not in ("", "0"):
    _LOG.setLevel(logging.INFO)
    _LOG.addHandler(logging.StreamHandler())


def log_choice(problem: Problem, backend: str, reason: str) -> None:
    """Once for each field and reason, however many solves there are."""
    if _LOG.isEnabledFor(logging.INFO):
        _log_once(name_of(problem.terms.field), backend, reason)


@lru_cache(maxsize=1024)
def _log_once(field: str, backend: str, reason: str) -> None:
    _LOG.info("odeflow: %s runs on the %s backend: %s", field, backend, reason)
