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
from functools import partial
from pathlib import Path

import pytest

from tests.support.calls import Call
from tests.support.handover import LONG_PAGES
from tests.support.pool import Pool, Server, eventually, prompt

HEALING_SECONDS = 60  # a kernel retransmits ever more rarely, so a link is back up to a cut's length after its end

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _inside(namespace):
    """This thread is, and so are the sockets, threads and processes that it makes meanwhile."""
    with open(_OWN_NAMESPACE) as home:
        _libc("setns", namespace.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            _libc("setns", home.fileno(), _CLONE_NEWNET)


class Namespace:
    def __init__(self, cleanup):
        with open(_OWN_NAMESPACE) as home:
            _libc("unshare", _CLONE_NEWNET)
            self._handle = cleanup.enter_context(open(_OWN_NAMESPACE))  # noqa: SIM115
            _libc("setns", home.fileno(), _CLONE_NEWNET)
        self.path = f"/proc/{os.getpid()}/fd/{self._handle.fileno()}"
        self.run("ip link set lo up")

    def entered(self):
        return _inside(self._handle)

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

    def listeners(self):
        """The address and port of each listening TCP socket."""
        sockets = self.run("ss --tcp --listening --numeric --no-header")
        pairs = (line.split()[3].rpartition(":") for line in sockets.splitlines())
        return {(address, int(port)) for address, _, port in pairs}

    def unacknowledged_bytes(self, other, but_port=0):
        """What the kernel holds for that host, in all of its TCP sockets."""
        sockets = self.run(f"ss --tcp --numeric --no-header dst {other.address} sport != {but_port}")
        return sum(int(line.split()[2]) for line in sockets.splitlines())


class Network:
    def __init__(self, cleanup):
        self.cleanup = cleanup
        self._numbers = itertools.count(1)
        self._home = cleanup.enter_context(open(_OWN_NAMESPACE))  # noqa: SIM115
        self.hub = Namespace(cleanup)
        with self.hub.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def left(self):
        """To reach the test's servers that are not on this network."""
        return _inside(self._home)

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


def _move_in(namespace, environment, brake):
    with open(namespace) as handle:
        _libc("setns", handle.fileno(), _CLONE_NEWNET)
    os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES=Host.DEVICE)
    os.environ.update(environment)
    if brake:
        brake()


class SpreadPool(Pool):
    """Each server has a host to itself, which is its `host`. Between workers, NIXL too crosses the network."""

    ROOM_PORT = 8998

    def __init__(self, network, lab, transport, prefills=1, decodes=1, environment=(), **settings):
        def started(command, brake=None, **settings):
            host = network.add_host()
            prepare = partial(_move_in, host.path, environment, brake)
            with host.entered():
                server = Server(command, lab.folder, host.address, prepare=prepare, **settings)
            network.cleanup.enter_context(server)
            server.host = host
            return server

        self.network, self.transport, self.brake = network, transport, lab.brake()
        both = {"model": lab.model, "kv_cache_tokens": 8192, "transport": transport, "brake": self.brake}
        both |= {"bootstrap_port": self.ROOM_PORT} | settings
        # Small steps make a transfer long enough to be interrupted.
        self.prefills = [started("prefill", max_batch_tokens=16, **both) for _ in range(prefills)]
        self.decodes = [started("decode", **both) for _ in range(decodes)]
        self.prefill, self.decode = self.prefills[0], self.decodes[0]
        prefill, decode = (",".join(worker.url for worker in role) for role in (self.prefills, self.decodes))
        self.router = started("router", prefill=prefill, decode=decode, disaggregate="always")
        self.servers = [*self.prefills, *self.decodes, self.router]
        self.wait_until_ready()

    @contextmanager
    def cut_in_mid_transfer(self, cut):
        """Yield the call that is caught, whose prompt has LONG_PAGES, and a way to heal early."""
        assert Call(self.router, prompt(40, 9), 1).wait().done
        before = self.prefill.computed()
        with ExitStack() as cutting:
            with self.brake.applied():
                call = Call(self.router, prompt(16 * LONG_PAGES, 0), 4, reading=False)
                self.network.cleanup.callback(call.connection.close)
                eventually(lambda: self.prefill.computed() > before + 32, interval=0.01)
                cutting.enter_context(self.network.cut(self.prefill.host, self.decode.host, CUTS[cut]))
                assert self.decode.pages("in_use") == LONG_PAGES
            yield call, cutting.close


CUTS = {"everything": None, "the data path": SpreadPool.ROOM_PORT}  # and the port that each spares
