"""Listening sockets and their URLs."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

from baton.utils.errors import BatonError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. The host "*" is every interface, IPv4 and IPv6 where the machine has both."""
    try:
        if host != "*":
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            return socket.create_server(address, family=family, backlog=BACKLOG)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=BACKLOG)
        return socket.create_server(("0.0.0.0", port), backlog=BACKLOG)
    except (socket.gaierror, UnicodeError) as error:
        raise BatonError(f"Cannot listen on {host!r}, port {port}: {error}") from None
    except OSError as error:
        raise BatonError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}") from None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def url_of(listener: socket.socket) -> str:
    """The URL by which a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    return http_url("127.0.0.1" if host in ("0.0.0.0", "::") else host, port)
