import signal

import pytest


@pytest.fixture
def ctrl_c():
    """Makes SIGINT interrupt, as in a terminal: a job started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
