"""The end-to-end test installs a chart and makes pods, so it must not reach a real cluster by accident."""

import json
from urllib.parse import urlsplit

from tests.support.apiserver import Tools


def refusal(environment, scratch):
    """Why the cluster may not be used, if so. This only reads the kubeconfig."""
    if not environment.get("KUBECONFIG"):
        return "Set KUBECONFIG to a disposable cluster's, or run `make kind`. ~/.kube/config is not used unasked."
    config = json.loads(Tools(environment["KUBECONFIG"], scratch).kubectl("config", "view", "--minify", "-o", "json"))
    context, server = config["current-context"], config["clusters"][0]["cluster"]["server"]
    local = urlsplit(server).hostname in ("127.0.0.1", "::1", "localhost")
    if (local and (context == "test" or context.startswith("kind-"))) or environment.get("E2E_CONTEXT") == context:
        return None
    return f"The context {context} ({server}) may be a real cluster. To use it all the same, set E2E_CONTEXT={context}."
