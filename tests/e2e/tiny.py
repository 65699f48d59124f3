"""A pool of two tiny checkpoints, whose answers say which of them served."""

import hashlib
import itertools
from contextlib import ExitStack, contextmanager

from tests.e2e.pool import Pool
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import Server, prompt, with_numbered_tokens
from tests.support.waiting import eventually

WEIGHTS = ("old", "new")
TOKENS = 200
# Small enough for a ConfigMap, by which any cluster's pods can have it.
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORKERS = {
    "engine": {"kvCacheTokens": 4096, "prefixCache": False},
    "resources": {"requests": {"cpu": "50m"}, "limits": {"cpu": 1}},
    "template": {
        "spec": {
            "volumes": [{"name": name, "configMap": {"name": name}} for name in WEIGHTS],
            "containers": [
                {"name": "main", "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in WEIGHTS]}
            ],
        }
    },
}


def make_models(tmp_path_factory):
    sources = [tiny_checkpoint(tmp_path_factory.mktemp("source"), seed=seed, **SHAPE) for seed in (0, 1)]
    return {
        name: with_numbered_tokens(source, tmp_path_factory.mktemp(name))
        for name, source in zip(WEIGHTS, sources, strict=True)
    }


def make_references(models, tmp_path_factory):
    """Prompts, each with the digests of its answers from `baton serve`. None of those has a near tie."""
    with ExitStack() as stack:
        logs = tmp_path_factory.mktemp("logs")
        servers = [
            stack.enter_context(Server("serve", logs, model=model, kv_cache_tokens=4096)) for model in models.values()
        ]
        found = []
        for tokens in (prompt(100, seed) for seed in itertools.count()):
            choices = [server.wait_until_ready().request(tokens, TOKENS, logprobs=2).choices[0] for server in servers]
            if all(
                max(top.values()) - min(top.values()) > 1e-3 for each in choices for top in each.logprobs.top_logprobs
            ):
                found.append((tokens, [hashlib.sha256(each.text.encode()).hexdigest() for each in choices]))
            if len(found) == 3:
                return found


def pool_with(models, tools, namespace, scratch):
    pool = Pool(tools, namespace, scratch)
    for name, folder in models.items():
        files = (f"--from-file={path.name}={path.resolve()}" for path in folder.iterdir())
        pool.kubectl("create", "configmap", name, *files)
    return pool


def start(pool, prefill=1, decode=2, **spec):
    sizes = {"prefill": WORKERS | {"replicas": prefill}, "decode": WORKERS | {"replicas": decode}}
    pool.apply(**{"model": {"source": "/old", "name": "model"}, "routing": {"disaggregate": "always"}} | sizes | spec)
    pool.expect("Ready", "Serving")


@contextmanager
def steady_load(pool, references, first="old"):
    """Yields a function that waits for more answers, and says which weights gave them. No answer may be a blend."""

    def weights(outcomes):
        return {WEIGHTS[references[each["prompt"]][1].index(each["digest"])] for each in outcomes if "digest" in each}

    def next_answers():
        seen = len(outcomes()) + 3  # those that are open now
        return weights(eventually(lambda: len(later := outcomes()[seen:]) > 5 and later, 120, 1))

    with pool.load([tokens for tokens, _ in references], TOKENS, clients=3, pause=0.1) as outcomes:
        assert next_answers() == {first}
        yield next_answers
    assert weights(outcomes()) <= {first, "new"}
    pool.wait_until_clean()
