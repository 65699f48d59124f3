"""The command as a process: its variables, its first seconds, its log's reader and what it leaves behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from baton.utils.errors import BatonError
from baton_cli.server_setup import refuse_misspelt_settings
from tests.cli.test_up import refusal, write_manifest
from tests.support.pool import eventually, fetch
from tests.support.posting import post
from tests.support.up import BATON, baton_up


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((name, "API_KEYS") for name in ("BATON_API_KEY", "BATON_APIKEYS", "BATON_KEY", "BATON_API_TOKEN")),
        *((name, "API_KEYS") for name in ("baton_api_key", "BATTON_API_KEYS", "BATON-API-KEYS")),
        *((name, "API_KEYS_FILE") for name in ("BATON_API_KEY_FILE", "BATON_API_KEYS_PATH", "BATON_TOKEN_FILE")),
        ("BATON_API_SECRET", "API_KEYS"),
        ("BATON_ADMIN_KEYS", "ADMIN_KEY"),
        ("BATON_ALLOWED_ORIGIN", "ALLOWED_ORIGINS"),
        ("BATON_KV_CACHE_TOKEN", "KV_CACHE_TOKENS"),
    ],
)
def test_a_near_miss_of_a_setting_is_named_without_its_value(name, meant):
    with pytest.raises(BatonError, match=f"{name}. Did you mean BATON_{meant}[?]") as refused:
        refuse_misspelt_settings({name: "MARK"})
    assert "MARK" not in str(refused.value)


def test_other_variables_pass():
    own = "BATON_URL BATON_VERSION BATON_HOME BATON_IMAGE BATON_CONFIG_FILE baton_port OPENAI_API_KEY AMAZON_API_KEY"
    links = "BATON_SERVICE_HOST BATON_ROUTER_SERVICE_PORT_HTTP BATON_PORT_8000_TCP_ADDR"
    refuse_misspelt_settings(dict.fromkeys([*own.split(), *links.split()], "1") | {"BATON_A_PORT": "tcp://[::1]:1"})


def test_a_server_with_a_misspelt_key_does_not_start():
    assert "BATON_API_KEY. Did you mean BATON_API_KEYS" in refusal("serve", "./model", BATON_API_KEY="key")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a PID namespace")
def test_as_a_containers_first_process_it_ends_on_a_sigterm_that_comes_while_it_imports(tmp_path):
    """A stand-in for a library holds the imports up."""
    (tmp_path / "typer.py").write_text(f"import time\nopen({str(tmp_path / 'importing')!r}, 'w')\ntime.sleep(60)")
    command = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", *BATON, "decode"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as container:
        try:
            eventually((tmp_path / "importing").exists)
            (first,) = psutil.Process(container.pid).children()
            first.terminate()
            assert container.wait(20) == 0
        finally:
            container.kill()


FLOOD = """
import logging, sys
from baton.telemetry.logs import configure_logging, flush_logs
configure_logging("info")
for number in range(100_000):
    logging.getLogger("baton").info("%d %s", number, "x" * 100)
print("logged", flush=True)
sys.stdin.read()
"""


def test_lines_that_nobody_reads_are_bounded_and_their_loss_is_counted():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], text=True, **pipes) as process:
        assert process.stdout.readline() == "logged\n"
        lines = process.communicate()[1].splitlines()
    dropped = sum(int(line.split()[2]) for line in lines if "were dropped" in line)
    kept = [int(line.split()[2]) for line in lines if line.endswith("x" * 100)]
    assert dropped and len(kept) + dropped == 100_000 and kept == sorted(kept)


@pytest.mark.slow
def test_a_pool_serves_while_its_supervisor_is_stopped_and_sigkill_leaves_no_folder(tmp_path, numbered_model):
    (scratch := tmp_path / "scratch").mkdir()
    manifest = write_manifest(tmp_path, numbered_model, prefill={"replicas": 0})
    with baton_up(tmp_path, "-f", manifest, TMPDIR=str(scratch)) as up:
        up.curl()
        up.process.send_signal(signal.SIGSTOP)
        try:
            long_id = {"X-Request-Id": "r" * 128}
            assert {post(up, [[5]] * 256, 1, headers=long_id).status for _ in range(4)} == {200}  # 250 kB of lines
            assert fetch(up.url + "/health")[0] == 200
        finally:
            up.process.send_signal(signal.SIGCONT)
        eventually(lambda: up.log().count("r" * 128) >= 1024)
        assert list(scratch.glob("baton-*"))
        up.process.kill()
        eventually(lambda: not list(scratch.glob("baton-*")), 10)
