import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def _enable_keyboard_interrupt():
    """A process started in the background inherits a SIGINT that is ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
