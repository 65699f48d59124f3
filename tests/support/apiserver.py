"""A real API server on loopback, and kubectl and helm for any cluster."""

import contextlib
import subprocess

from benchmarks.harness.control_plane import ControlPlane, isolated_environment
from tests.support.tools import tool


class Refused(AssertionError):
    """kubectl or helm failed, with this message."""


class Tools:
    def __init__(self, kubeconfig, scratch):
        self.environment = isolated_environment(kubeconfig) | {"KUBECACHEDIR": str(scratch / "kube-cache")}

    def kubectl(self, *arguments, stdin=None):
        return self._run("kubectl", arguments, stdin)

    def helm(self, *arguments):
        return self._run("helm", arguments, None)

    def _run(self, name, arguments, stdin):
        command = [tool(name), *map(str, arguments)]
        result = subprocess.run(command, input=stdin, env=self.environment, capture_output=True, text=True)
        if result.returncode:
            raise Refused(result.stderr)
        return result.stdout


@contextlib.contextmanager
def api_server(folder):
    server = ControlPlane(folder, tool)
    server.tools = Tools(server.admin_kubeconfig, folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()
