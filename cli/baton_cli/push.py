"""`baton push`."""

import sys

from tqdm import tqdm

from baton.config.spec import is_in_redis
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.push import Push
from baton.store.weights.source import fetch_model
from baton.utils.errors import BatonError


def push_model(source: str, revision: str, url: str) -> None:
    if is_in_redis(source):
        raise BatonError("The model comes first, as a hub id or a folder: baton push MODEL redis://host:port/name")
    push = Push(url)
    checkpoint = read_checkpoint(fetch_model(source, revision, progress=True))
    with tqdm(desc=push.place, unit="B", unit_scale=True, file=sys.stderr) as bar:
        push.run(checkpoint, bar.reset, bar.update)
    print(f"Pushed {len(checkpoint.tensors)} tensors. Serve them with `source: {push.place}`.")
