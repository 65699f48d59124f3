import json

import pytest

from tests.e2e.guard import refusal


def test_no_kubeconfig_is_refused(tmp_path):
    assert "Set KUBECONFIG" in refusal({}, tmp_path)


@pytest.mark.parametrize(
    ("context", "host", "named", "allowed"),
    [
        ("kind-baton", "127.0.0.1", "", True),
        ("test", "127.0.0.1", "", True),
        ("production", "127.0.0.1", "", False),  # a tunnel
        ("test", "cluster.invalid", "", False),
        ("staging", "cluster.invalid", "production", False),
        ("staging", "cluster.invalid", "staging", True),
    ],
)
def test_only_a_disposable_or_named_cluster_is_used(tmp_path, context, host, named, allowed):
    config = {
        "current-context": context,
        "contexts": [{"name": context, "context": {"cluster": "one"}}],
        "clusters": [{"name": "one", "cluster": {"server": f"https://{host}:1"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    assert (refusal({"KUBECONFIG": str(path), "E2E_CONTEXT": named}, tmp_path) is None) == allowed
