import gc
import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def collector():
    """A command that runs in this process turns it off."""
    yield
    gc.enable()
