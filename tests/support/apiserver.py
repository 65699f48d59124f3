"""A real etcd and kube-apiserver on loopback, and kubectl and helm for any cluster."""

import contextlib
import json
import os
import secrets
import socket
import subprocess

from tests.support.tools import ROOT, tool
from tests.support.waiting import eventually

CHART = ROOT / "charts/baton"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def isolated_environment(kubeconfig):
    """With nothing that could lead to another cluster, even when the tests themselves run in a pod."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "HELM_KUBE", "BATON_"))}
    return kept | {"KUBECONFIG": str(kubeconfig)}


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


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


class ApiServer:
    """It has no controllers and no kubelet: nothing is garbage-collected, and no pod runs."""

    def __init__(self, folder, port):
        self.folder, self.port, self.admin_token = folder, port, secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{port}"
        self.certificate = folder / "certificates/apiserver.crt"
        self.audit_log = folder / "audit.log"
        self.tools = Tools(self.kubeconfig(self.admin_token), folder)

    def kubeconfig(self, token, port=None):
        cluster = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "only",
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
            "clusters": [{"name": "only", "cluster": cluster}],
            "users": [{"name": "only", "user": {"token": token}}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path

    def operator_requests(self, namespace):
        """The (verb, resource) of each request that a service account has made in the namespace."""
        events = [json.loads(line) for line in self.audit_log.read_text().split("\n")[:-1]]
        targets = [(event["verb"], event.get("objectRef", {})) for event in events]
        return [(verb, target["resource"]) for verb, target in targets if target.get("namespace") == namespace]


@contextlib.contextmanager
def api_server(folder):
    client_port, peer_port, port = free_ports(3)
    server = ApiServer(folder, port)
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    etcd = [
        tool("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--unsafe-no-fsync",
    ]
    key = folder / "accounts.key"
    subprocess.run([tool("openssl"), "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key], check=True)
    (folder / "tokens.csv").write_text(f"{server.admin_token},admin,admin,system:masters\n")
    audit = {"level": "Metadata", "userGroups": ["system:serviceaccounts"], "omitStages": ["RequestReceived"]}
    (folder / "audit.json").write_text(
        json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audit]})
    )
    apiserver = [
        tool("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={server.certificate.parent}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--disable-admission-plugins=ServiceAccount",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--audit-policy-file={folder}/audit.json",
        f"--audit-log-path={server.audit_log}",
    ]
    with running(etcd, folder / "etcd.log"), running(apiserver, folder / "apiserver.log") as process:

        def answers():
            if process.poll() is not None:
                raise RuntimeError((folder / "apiserver.log").read_text()[-2000:])
            return server.tools.kubectl("get", "--raw", "/readyz")

        eventually(answers, seconds=120, interval=0.5)
        yield server
