import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def no_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache and key, and out of each other's results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHWELD_CACHE", "off")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
