"""Files in memory that the processes of one user open through /proc, and that end with the last of them."""

import os
from pathlib import Path


def descriptor_path(descriptor: int) -> Path:
    """Where another process of this user can open what this process has open."""
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")


def can_share_memfds() -> bool:
    try:
        with open(os.memfd_create("baton-probe"), "rb") as file:
            return os.path.samestat(descriptor_path(file.fileno()).stat(), os.fstat(file.fileno()))
    except (AttributeError, OSError):
        return False
