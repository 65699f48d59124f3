"""Sizes in bytes, written as Kubernetes writes them."""

import re
from decimal import Decimal

QUANTITY = r"([0-9]{1,18}(\.[0-9]{1,9})?)([KMGTP]i|[kMGTP])?"


def parse_bytes(size: object) -> int:
    if not (found := re.fullmatch(QUANTITY, str(size))):
        raise ValueError("must be a size such as 500Mi, 4Gi or 2G")
    unit = found[3] or ""
    power = " KMGTP".index(unit[:1].upper() or " ")
    return int(Decimal(found[1]) * (1024 if unit.endswith("i") else 1000) ** power)
