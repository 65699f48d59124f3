"""Time the operator on many pools, against a real API server and under the chart's RBAC.

This program plays the controllers, the kubelets and the routers: each pod is ready as soon as it is asked for.
"""

import argparse
import asyncio
import json
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil
from aiohttp import web

from baton.config.spec import API_VERSION, KIND, PLURAL
from baton.protocol.pool_state import STATE_PATH
from baton.protocol.router_report import REPORT_PATH, RouterLoad, RouterReport
from baton.utils.errors import BatonError
from baton_operator.resources.objects import Object, condition
from benchmarks.harness.control_plane import CHART, WRITES, ControlPlane, free_ports, isolated_environment, running
from benchmarks.run import count

ROOT = CHART.parents[1]
NAMESPACE = "default"
EDITS = 30
QUIET_SECONDS = 65  # two of the operator's resync periods
LIMIT_SECONDS = 900

_POOLS = f"/apis/{API_VERSION}/namespaces/{NAMESPACE}/{PLURAL}"
_DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


class FakeCluster:
    def __init__(self, http: aiohttp.ClientSession, report_port: int) -> None:
        self.complete: set[str] = set()
        self.replicas: dict[str, int] = {}  # that each Deployment has been given pods for
        self.edited: asyncio.Queue[float] = asyncio.Queue()  # when a Deployment was seen to grow
        self._http = http
        self._report_port = report_port

    async def create(self, name: str, autoscaled: bool) -> None:
        workers = {"resources": {"limits": {"memory": "2Gi"}}} | ({"maxReplicas": 4} if autoscaled else {})
        spec = {"model": {"source": "org/model"}, "prefill": workers, "decode": workers}
        await self._send(
            "POST", _POOLS, {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
        )

    async def edit(self, name: str) -> None:
        await self._send("PATCH", f"{_POOLS}/{name}", {"spec": {"decode": {"replicas": 2}}})

    async def follow_pools(self) -> None:
        async for pool in self._watch(_POOLS):
            progress, name = condition(pool, "Progressing"), pool["metadata"]["name"]
            self.complete.discard(name)
            if (progress.get("reason"), progress.get("observedGeneration")) == (
                "Complete",
                pool["metadata"]["generation"],
            ):
                self.complete.add(name)

    async def run_pods(self, tasks: asyncio.TaskGroup) -> None:
        async for deployment in self._watch(_DEPLOYMENTS):
            name, wanted = deployment["metadata"]["name"], deployment["spec"]["replicas"]
            had, self.replicas[name] = self.replicas.get(name, 0), wanted
            if 0 < had < wanted:
                self.edited.put_nowait(time.monotonic())
            if deployment.get("status", {}).get("observedGeneration") != deployment["metadata"]["generation"]:
                tasks.create_task(self._start(deployment, range(had, wanted)))

    async def _start(self, deployment: Object, numbers: range) -> None:
        name, template = deployment["metadata"]["name"], deployment["spec"]["template"]
        template["spec"]["containers"][0]["ports"][0]["containerPort"] = self._report_port
        for pod in (f"{name}-{number}" for number in numbers):
            await self._send("POST", _PODS, template | {"metadata": template["metadata"] | {"name": pod}})
            ready = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
            await self._send("PATCH", f"{_PODS}/{pod}/status", {"status": ready})
        status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), numbers.stop)
        status["observedGeneration"] = deployment["metadata"]["generation"]
        await self._send("PATCH", f"{_DEPLOYMENTS}/{name}/status", {"status": status})

    async def _send(self, method: str, path: str, body: Object) -> None:
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        async with self._http.request(method, path, data=json.dumps(body), headers=headers) as reply:
            await reply.read()

    async def _watch(self, path: str) -> AsyncIterator[Object]:
        async with self._http.get(path, params={"watch": "true"}) as reply:
            async for line in reply.content:
                yield msgspec.json.decode(line)["object"]
        raise BatonError(f"The watch on {path} has ended")


async def _measure(plane: ControlPlane, operator: psutil.Process, pools: int) -> None:
    async def report(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(RouterReport(demand=RouterLoad(), workers=[])))

    async def state_link(request: web.Request) -> web.WebSocketResponse:
        link = web.WebSocketResponse()
        await link.prepare(request)
        async for _ in link:
            pass
        return link

    app, (report_port,) = web.Application(), free_ports(1)
    app.add_routes([web.get(REPORT_PATH, report), web.get(STATE_PATH, state_link)])
    routers = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await routers.setup()
    await web.TCPSite(routers, "127.0.0.1", report_port).start()
    http = aiohttp.ClientSession(
        plane.url,
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.certificate), limit=10),
        headers={"Authorization": f"Bearer {plane.admin_token}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )
    async with asyncio.timeout(LIMIT_SECONDS), http, asyncio.TaskGroup() as tasks:
        world = FakeCluster(http, report_port)
        watches = [tasks.create_task(work) for work in (world.follow_pools(), world.run_pods(tasks))]
        await _stages(world, plane, operator, [f"pool-{number}" for number in range(pools)])
        for watch in watches:
            watch.cancel()
    await routers.cleanup()


async def _stages(world: FakeCluster, plane: ControlPlane, operator: psutil.Process, names: list[str]) -> None:
    async def converged() -> None:
        while len(world.complete) < len(names):
            await asyncio.sleep(0.1)

    began = time.monotonic()
    for number, name in enumerate(names):
        await world.create(name, autoscaled=number % 2 == 0)
    await converged()
    print(f"{len(names)} pools complete: {time.monotonic() - began:.1f} s (target 60)")

    await asyncio.sleep(1)  # for the last pool's events
    before, processor = len(plane.operator_requests(NAMESPACE)), sum(operator.cpu_times()[:2])
    await asyncio.sleep(QUIET_SECONDS)
    verbs = [verb for verb, _ in plane.operator_requests(NAMESPACE)[before:]]
    share = (sum(operator.cpu_times()[:2]) - processor) / QUIET_SECONDS
    writes = sum(verb in WRITES for verb in verbs)
    print(
        f"Settled for {QUIET_SECONDS} s: {writes} writes (target 0), {len(verbs) - writes} reads, {share:.1%} of a core"
    )

    delays = []
    for name in names[:EDITS]:
        began = time.monotonic()
        await world.edit(name)
        delays.append(await world.edited.get() - began)
        await asyncio.sleep(1)  # so that the edits meet every part of a round
    print(f"An edit is acted on: median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s (target 2)")
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{operator.pid}/status").read_text().splitlines())
    print(f"Peak resident memory: {int(fields['VmHWM'].split()[0]) * 1024 / 1e6:.0f} MB (target 200)")


def _tool(name: str) -> str:
    return str(ROOT / ".tools/kubernetes/bin" / name)


def _start_operator(plane: ControlPlane, stack: ExitStack) -> psutil.Process:
    def call(name: str, *arguments: Any) -> str:
        environment = isolated_environment(plane.admin_kubeconfig) | {"KUBECACHEDIR": str(plane.folder)}
        return subprocess.check_output([_tool(name), *arguments], env=environment, text=True)

    call("helm", "install", "baton", CHART)
    call("kubectl", "wait", "crd", "--all", "--for", "condition=Established")
    environment = isolated_environment(plane.kubeconfig(call("kubectl", "create", "token", "baton-operator").strip()))
    command = [sys.executable, "-m", "baton_cli", "operator", "--image=localhost/baton:dev", "--port=0"]
    log = plane.folder / "operator.log"
    process = stack.enter_context(running(command, log, env=environment))
    while "Watching" not in log.read_text():
        if process.poll() is not None:
            raise BatonError(f"The operator did not start:\n{log.read_text()}")
        time.sleep(0.1)
    return psutil.Process(process.pid)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pools", description=__doc__)
    parser.add_argument("--pools", type=count, default=200, help="half of them autoscaled; default: %(default)s")
    pools = parser.parse_args(arguments).pools
    if subprocess.call([ROOT / "scripts/install-test-tools.sh"]):
        sys.exit(1)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        plane = ControlPlane(Path(folder), _tool)
        stack.callback(plane.stop)
        try:
            plane.start()
            asyncio.run(_measure(plane, _start_operator(plane, stack), pools))
        except BatonError as error:
            sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
