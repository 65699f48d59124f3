"""A real etcd and kube-apiserver on loopback, for the operator's benchmark and its tests."""

import json
import os
import secrets
import socket
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from baton.utils.errors import BatonError

CHART = Path(__file__).parents[2] / "charts/baton"
WRITES = {"create", "update", "patch", "delete"}
_START_SECONDS = 120


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def isolated_environment(kubeconfig: object) -> dict[str, str]:
    """With nothing that could lead to another cluster, even from within a pod."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "HELM_KUBE", "BATON_"))}
    return kept | {"KUBECONFIG": str(kubeconfig)}


@contextmanager
def running(command: Sequence[object], log: Path, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ControlPlane:
    """It has no controllers and no kubelet: nothing is garbage-collected, and no pod runs."""

    def __init__(self, folder: Path, tool: Callable[[str], str]) -> None:
        """`tool` gives a program's path."""
        self._client_port, self._peer_port, self.port = free_ports(3)
        self.folder, self.admin_token = folder, secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate = folder / "certificates/apiserver.crt"
        self.admin_kubeconfig = self.kubeconfig(self.admin_token)
        self._tool = tool
        self._etcd, self._api = ExitStack(), ExitStack()

    def start(self) -> None:
        folder, clients, peers = self.folder, self._clients, f"http://127.0.0.1:{self._peer_port}"
        make_key = [self._tool("openssl"), "ecparam", "-name", "prime256v1", "-genkey", "-noout"]
        subprocess.run([*make_key, "-out", str(folder / "accounts.key")], check=True)
        (folder / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        rule = {"level": "Metadata", "userGroups": ["system:serviceaccounts"], "omitStages": ["RequestReceived"]}
        (folder / "audit.json").write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]})
        )
        etcd = [
            self._tool("etcd"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        ]
        self._etcd.enter_context(running(etcd, folder / "etcd.log"))
        self.start_api()

    def stop(self) -> None:
        self.stop_api()
        self._etcd.close()

    def start_api(self) -> None:
        folder, log = self.folder, self.folder / "apiserver.log"
        command = [
            self._tool("kube-apiserver"),
            f"--etcd-servers={self._clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=ServiceAccount",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            f"--audit-policy-file={folder}/audit.json",
            f"--audit-log-path={folder}/audit.log",
        ]
        process, deadline = self._api.enter_context(running(command, log)), time.monotonic() + _START_SECONDS
        while not self._answers():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BatonError(f"kube-apiserver did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)

    def stop_api(self) -> None:
        self._api.close()

    def kubeconfig(self, token: str, port: int | None = None) -> Path:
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

    def operator_requests(self, namespace: str) -> list[tuple[str, str]]:
        """The verb and resource of each request that a service account has made in the namespace."""
        events = [json.loads(line) for line in (self.folder / "audit.log").read_text().split("\n")[:-1]]
        targets = [(event["verb"], event.get("objectRef", {})) for event in events]
        return [(verb, target["resource"]) for verb, target in targets if target.get("namespace") == namespace]

    @property
    def _clients(self) -> str:
        return f"http://127.0.0.1:{self._client_port}"

    def _answers(self) -> bool:
        request = urllib.request.Request(f"{self.url}/readyz", headers={"Authorization": f"Bearer {self.admin_token}"})
        with suppress(OSError):
            secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
            urllib.request.build_opener(urllib.request.ProxyHandler({}), secure).open(request, timeout=5).close()
            return True
        return False
