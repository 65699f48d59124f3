"""Service discovery: resolves the addresses in the settings to workers' URLs."""

import asyncio
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from baton.config.spec import Role
from baton.utils.errors import BatonError
from baton.utils.sockets import http_url


@dataclass
class WorkerSource:
    """http://host:port is one worker. dns://name:port is one at each of the name's addresses."""

    role: Role
    host: str
    port: int
    by_dns: bool
    urls: set[str] = field(default_factory=set)  # from the latest lookup
    resolved: bool = False  # A lookup has been answered, even if with no address.

    @classmethod
    def parse(cls, role: Role, address: str) -> "WorkerSource":
        try:
            parts = urlsplit(address)
            if parts.scheme in ("http", "dns") and parts.hostname and parts.port and not parts.path.strip("/"):
                parts.hostname.encode("idna")
                return cls(role, parts.hostname, parts.port, parts.scheme == "dns")
        except ValueError:
            pass
        raise BatonError(f"Bad setting: {role}: {address!r} is neither http://host:port nor dns://name:port")

    async def resolve(self) -> set[str]:
        if not self.by_dns:
            self.urls, self.resolved = {http_url(self.host, self.port)}, True
            return self.urls
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except OSError as error:
            # A Service without pods has no name. Any other failure is the resolver's, and says nothing about the pods.
            if error.errno == socket.EAI_NONAME:
                self.urls, self.resolved = set(), True
        else:
            self.resolved = True
            # A dual-stack pod has an address of each family, and is still one worker.
            self.urls = {http_url(str(address[0]), self.port) for family, *_, address in found if family == found[0][0]}
        return self.urls
