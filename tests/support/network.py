"""A network that a test can cut: hosts in namespaces of their own, each joined by a veth pair to a routing hub.

The namespaces have no names and no way out, and only descriptors hold them, so they end with the test process.
"""

import ctypes
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.pool import Pool, Server

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespace:
    def __init__(self, cleanup):
        with open(_OWN_NAMESPACE) as home:
            _libc("unshare", _CLONE_NEWNET)
            self._handle = cleanup.enter_context(open(_OWN_NAMESPACE))  # noqa: SIM115
            _libc("setns", home.fileno(), _CLONE_NEWNET)
        self.path = f"/proc/{os.getpid()}/fd/{self._handle.fileno()}"
        self.run("ip link set lo up")

    @contextmanager
    def entered(self):
        """This thread is inside, and so are the sockets, threads and processes that it makes meanwhile."""
        with open(_OWN_NAMESPACE) as home:
            _libc("setns", self._handle.fileno(), _CLONE_NEWNET)
            try:
                yield
            finally:
                _libc("setns", home.fileno(), _CLONE_NEWNET)

    def run(self, command):
        with self.entered():
            return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


class Host(Namespace):
    DEVICE = "eth0"

    def __init__(self, cleanup, hub, number):
        super().__init__(cleanup)
        self.address, gateway, self.port = f"10.0.{number}.2", f"10.0.{number}.1", f"port{number}"
        hub.run(f"ip link add name {self.port} type veth peer name {self.DEVICE} netns {self.path}")
        for side, device, address in [(hub, self.port, gateway), (self, self.DEVICE, self.address)]:
            side.run(f"ip address add {address}/24 dev {device}")
            side.run(f"ip link set {device} up")
        self.run(f"ip route add default via {gateway}")

    def sent_bytes(self):
        return json.loads(self.run(f"ip -json -statistics link show {self.DEVICE}"))[0]["stats64"]["tx"]["bytes"]

    def unacknowledged_bytes(self, other, but_port=0):
        """What the kernel holds for that host, in all of its TCP sockets."""
        sockets = self.run(f"ss --tcp --numeric --no-header dst {other.address} sport != {but_port}")
        return sum(int(line.split()[2]) for line in sockets.splitlines())


class Network:
    def __init__(self, cleanup):
        self.cleanup = cleanup
        self._numbers = itertools.count(1)
        self.hub = Namespace(cleanup)
        with self.hub.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def add_host(self):
        return Host(self.cleanup, self.hub, next(self._numbers))

    @contextmanager
    def cut(self, one, other, but_port=None):
        """The hub drops their packets without a word, so neither kernel knows more than it would of a real cut."""
        rules = []
        for way in [f"from {one.address} to {other.address}", f"from {other.address} to {one.address}"]:
            if but_port:
                rules += [f"priority 1 {way} ipproto tcp {end} {but_port} table main" for end in ("sport", "dport")]
            rules.append(f"priority 2 {way} blackhole")
        with ExitStack() as healing:
            for rule in rules:
                self.hub.run(f"ip rule add {rule}")
                healing.callback(self.hub.run, f"ip rule delete {rule}")
            yield


@contextmanager
def private_network():
    """The calling thread is on the hub meanwhile, from where it reaches every host through any cut."""
    if sys.platform != "linux" or not shutil.which("ip"):
        pytest.skip("needs Linux and iproute2")
    with ExitStack() as cleanup:
        try:
            network = Network(cleanup)
        except PermissionError:
            pytest.skip("needs the right to make network namespaces, which root has")
        with network.hub.entered():
            yield network


class SpreadPool(Pool):
    """Each server has a host to itself, which is its `host`. Between workers, NIXL too crosses the network."""

    ROOM_PORT = 8998

    def __init__(self, network, model, logs, transport, prefills=1, decodes=1, **settings):
        def started(command, **settings):
            host = network.add_host()
            over_tcp = ["env", "UCX_TLS=tcp", f"UCX_NET_DEVICES={host.DEVICE}"]
            with host.entered():
                server = network.cleanup.enter_context(Server(command, logs, host.address, over_tcp, **settings))
            server.host = host
            return server

        self.transport = transport
        both = {"model": model, "transport": transport, "bootstrap_port": self.ROOM_PORT} | settings
        # Small steps make a transfer long enough to be interrupted.
        self.prefills = [started("prefill", max_batch_tokens=16, **both) for _ in range(prefills)]
        self.decodes = [started("decode", **both) for _ in range(decodes)]
        self.prefill, self.decode = self.prefills[0], self.decodes[0]
        prefill, decode = (",".join(worker.url for worker in role) for role in (self.prefills, self.decodes))
        self.router = started("router", prefill=prefill, decode=decode, disaggregate="always")
        self.servers = [*self.prefills, *self.decodes, self.router]
        self.wait_until_ready()
