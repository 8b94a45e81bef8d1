import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.processes import cli_json

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No test downloads the sentence encoder unasked, or finds it in the user's cache.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).with_name("no-models"))}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def shared_data(name):
    """A folder of real play, which lies beside the checkout and is not part of it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the data is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def hanabi():
    return shared_data("hanabi")


@pytest.fixture(scope="session")
def overcooked():
    return shared_data("overcooked")


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """The program `peerloom-micro`: the one that PEERLOOM_MICRO names, or else a new build."""
    if "PEERLOOM_MICRO" in os.environ:
        return Path(os.environ["PEERLOOM_MICRO"])
    return Path(cli_json("build-sidecar", "--output", tmp_path_factory.mktemp("dist"))["folder"], "peerloom-micro")


def pytest_configure():
    """A shell ignores Ctrl-C in what it starts in the background, and the tests' processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
