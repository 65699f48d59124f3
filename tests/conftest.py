import os

import pytest
from hypothesis import settings

from tests.support import SMOLLM

os.environ["UCX_NET_DEVICES"] = "lo"
settings.register_profile("baton", derandomize=True, deadline=None, database=None)
settings.load_profile("baton")


@pytest.fixture(scope="session")
def smollm():
    """The real model's folder. Treat it as read-only: it is the hub's cache."""
    from pathlib import Path

    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "merges.txt"]
    return Path(snapshot_download(SMOLLM, allow_patterns=patterns, ignore_patterns=["*/*"]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, only tests that need special hardware may skip."""
    report = yield
    if report.skipped and os.environ.get("CI") and not any(map(item.get_closest_marker, ["gpu", "rdma"])):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr[-1]}"
    return report
