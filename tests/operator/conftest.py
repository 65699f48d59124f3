import secrets

import pytest

from benchmarks.harness.control_plane import CHART
from tests.operator.harness import Namespace, operator_of
from tests.support.apiserver import api_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """An API server with the chart's CRD and no operator."""
    with api_server(tmp_path_factory.mktemp("apiserver")) as server:
        server.tools.helm("install", "first", CHART, "--set", "watchNamespace=default")
        server.tools.kubectl("wait", "crd/inferencepools.serving.baton.dev", "--for", "condition=Established")
        yield server


@pytest.fixture
def namespace(server):
    yield (namespace := Namespace(server, f"test-{secrets.token_hex(4)}"))
    namespace.call("DELETE", "inferencepools")  # or the next operator would take them all over first


@pytest.fixture(scope="module")
def operator(server):
    """For the whole cluster, and with no periodic resync, so that what it does it does because of a watch."""
    with operator_of(server, BATON_RESYNC_SECONDS="3600") as operator:
        yield operator
