import pytest

from baton.config.environment import router_environment, worker_environment
from baton.config.settings import RouterSettings, WorkerSettings
from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton_operator.settings import OperatorSettings


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CONFIG_FILE", str(tmp_path / "baton.yaml"))
    return tmp_path / "baton.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_the_file(config_file, monkeypatch, encoding):
    config_file.write_text("model: café\r\nport: 1\r\nthreads: 1\r\ndtype:\r\ndecode: [for-the-router]\r\n", encoding)
    monkeypatch.setenv("BATON_PORT", "2")
    monkeypatch.setenv("BATON_THREADS", "2")
    settings = WorkerSettings.load(port=3, threads=None)
    assert (settings.port, settings.threads, settings.model, settings.dtype) == (3, 2, "café", "auto")


@pytest.mark.parametrize(
    ("text", "named"), [("prot: 1", "unknown settings: prot"), ("- 1", "mapping"), ("a: [", "not valid YAML")]
)
def test_a_bad_file_is_named(config_file, text, named):
    config_file.write_text(text)
    with pytest.raises(BatonError, match=named):
        WorkerSettings.load(model="m")


@pytest.mark.parametrize("value", ["MARK: x", "*MARK", "!MARK x", '"MARK', "[MARK", "@MARK", "{MARK: 1}"])
def test_a_secret_that_is_badly_written_is_not_quoted(config_file, value):
    config_file.write_text(f"port: 1\napi_keys: {value}")
    with pytest.raises(BatonError, match=r"line 2|api_keys") as refusal:
        RouterSettings.load()
    assert "MARK" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("port", "99999"), ("page_size", "24"), ("dtype", "int4"), ("threads", "0"), ("config_overrides", "{")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"BATON_{name.upper()}", value)
    with pytest.raises(BatonError, match=name):
        WorkerSettings.load(model="m")


def test_every_field_of_a_manifest_reaches_its_setting(monkeypatch):
    model = {"source": "7", "revision": "r", "name": "null", "dtype": "float32", "maxContextTokens": 9}
    model |= {"configOverrides": {"rope": {"a": None}}, "chatTemplate": '{"x"}\n', "parser": "none"}
    model |= {"implementation": "transformers"}
    engine = {"kvCacheTokens": 64, "maxBatchTokens": 8, "maxRequests": 2, "prefixCache": False}
    rest = {"kvCache": {"pageSize": 32}, "transfer": {"transport": "nixl", "backend": "libfabric"}}
    rest |= {"routing": {"disaggregate": "always", "queueTimeoutSeconds": 5}}
    spec = PoolSpec.model_validate({"model": model, "decode": {"engine": engine}} | rest)
    for name, value in worker_environment(spec, "decode").items():
        monkeypatch.setenv(name, value)

    assert WorkerSettings.load().model_dump(exclude_defaults=True) == {
        "model": "7",
        "model_revision": "r",
        "model_name": "null",
        "dtype": "float32",
        "implementation": "transformers",
        "max_context_tokens": 9,
        "config_overrides": {"rope": {"a": None}},
        "chat_template": '{"x"}\n',
        "parser": "none",
        "page_size": 32,
        "kv_cache_tokens": 64,
        "max_batch_tokens": 8,
        "max_requests": 2,
        "prefix_cache": False,
        "transport": "nixl",
        "transfer_backend": "libfabric",
    }
    for name, value in router_environment(spec, ["a", "b"], ["c"]).items():
        monkeypatch.setenv(name, value)
    router = {"prefill": ["a", "b"], "decode": ["c"], "disaggregate": "always", "queue_timeout_seconds": 5}
    assert RouterSettings.load().model_dump(exclude_defaults=True) == router


@pytest.mark.parametrize("settings", [WorkerSettings, RouterSettings, OperatorSettings])
def test_every_setting_has_a_description(settings):
    assert [name for name, field in settings.model_fields.items() if not field.description] == []


def test_every_manifest_field_has_a_description():
    schema = PoolSpec.model_json_schema()
    fields = [each for section in (schema, *schema["$defs"].values()) for each in section["properties"].items()]
    assert [name for name, field in fields if not field.get("description")] == []


def test_defaults_stay_out_of_a_workers_environment():
    assert worker_environment(PoolSpec.model_validate({"model": {"source": "m"}}), "prefill") == {"BATON_MODEL": "m"}
