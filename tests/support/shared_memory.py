"""What /proc shows of the weights that a process shares."""

from collections import Counter
from pathlib import Path

from baton.utils.weight_folder import FILE_NAME


def weight_files(process, field="Size"):
    """By inode, the bytes of each shared block that it maps. `field` is one of those in smaps, such as Pss."""
    sizes, inode = Counter(), None
    for line in Path(f"/proc/{process.pid}/smaps").read_text().splitlines():
        name, *values = line.split()
        if not name.endswith(":"):
            inode = int(values[3]) if f"/memfd:{FILE_NAME}" in line else None
        elif inode and name == f"{field}:":
            sizes[inode] += 1024 * int(values[0])
    return sizes
