import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def no_cache():
    """Keeps the tests out of the user's cache, and out of each other's results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHWELD_CACHE", "off")
        yield
