"""The text of a file that a user saved, such as a trace or a profile."""

import io
from pathlib import Path

from baton.core.errors import BatonError


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise BatonError(f"{path} is larger than {most_bytes >> 20} MiB")
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BatonError(f"{path} is not UTF-8 text: save it as UTF-8") from None
