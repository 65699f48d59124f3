import pytest

from baton.config.manifest import read_pool
from baton.utils.errors import BatonError

POOL = """\
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smollm
spec:
  model:
    source: org/model
"""
GATEWAY_POOL = "apiVersion: inference.networking.k8s.io/v1\nkind: InferencePool\nmetadata: {name: smollm}\nspec: {}\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 8}]\n" for n in range(12))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "pool.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_pool(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        POOL,
        POOL.replace("\n", "\r\n").encode("utf-8-sig"),
        POOL.encode("utf-16"),
        f"---\n{GATEWAY_POOL}---\napiVersion: v1\nkind: Secret\n---\n{POOL}---\n",
        POOL.replace("  name:", "  namespace: team\n  creationTimestamp: 2026-01-02T03:04:05Z\n  name:") + "status: {}",
        POOL + "    name:\n  decode:\n",
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "other kinds", "from a cluster", "blanks"],
)
def test_the_same_pool_however_it_is_saved(read, content):
    manifest = read(content)
    assert manifest.name == "smollm"
    assert manifest.spec.model_dump(exclude_unset=True) == {"model": {"source": "org/model"}}


def test_dates_and_numeric_keys_are_text_as_in_kubectl(read):
    model = read(POOL + "    revision: 2024-08-26\n    configOverrides: {id2label: {0: a}}\n").spec.model
    assert (model.revision, model.config_overrides) == ("2024-08-26", {"id2label": {"0": "a"}})


def test_a_merge_key_may_be_overridden(read):
    spec = read(
        POOL + "  prefill: &both {replicas: 2, engine: {maxRequests: 4}}\n  decode: {<<: *both, replicas: 3}"
    ).spec
    assert (spec.prefill.replicas, spec.decode.replicas, spec.decode.engine.max_requests) == (2, 3, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "but holds 0"),
        (GATEWAY_POOL, "but holds 0"),
        (f"{POOL}---\n{POOL}", "but holds 2"),
        ("just text", "is not a manifest"),
        ("a: [", "not valid YAML"),
        (POOL.replace("v1alpha1", "v2"), "apiVersion: must be serving.baton.dev/v1alpha1"),
        (POOL.replace("serving.baton.dev/", ""), "apiVersion: must be serving.baton.dev/v1alpha1"),
        (POOL.replace("InferencePool", "Inferencepool"), "kind: Input should be 'InferencePool'"),
        (POOL.replace("smollm", "SmolLM"), "metadata.name: a pool's name must be"),
        (POOL.replace("  name: smollm\n", ""), "metadata: Field required"),
        (POOL + "decode: {replicas: 2}\n", "decode: unknown field"),
        (POOL + "  kv_cache: {}\n", "spec.kv_cache: unknown field"),
        (POOL + "  decode: {replicas: yes}\n", "spec.decode.replicas"),
        (POOL + "  decode: {replicas: 2}\n  decode: {}\n", "line 9: decode is given twice"),
        (POOL + "    configOverrides: {a: .nan}\n", "JSON cannot"),
        (POOL + "    configOverrides: &loop {a: *loop}\n", "JSON cannot"),
        (BOMB, "expands to more than 4 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(BatonError, match=message):
        read(content)


@pytest.mark.parametrize(
    "source", ["redis://:hunter2@cache/m", "https://me:hunter2@hub/m", "https://hub/m?token=hunter2"]
)
def test_credentials_are_refused_and_not_repeated(read, source):
    with pytest.raises(BatonError, match=r"spec\.model\.source: .* no credentials") as refusal:
        read(POOL.replace("org/model", source))
    assert "hunter2" not in str(refusal.value)


def test_a_folder_may_have_any_name(read):
    assert read(POOL.replace("org/model", "/models/llama@v2")).spec.model.source == "/models/llama@v2"
