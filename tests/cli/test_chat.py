import asyncio
import contextlib
import io
import os
import pty
import signal
import socket
import sys

import pytest

from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import BatonError, RequestError
from baton_cli.chat import chat
from benchmarks.loadgen.client import connect
from tests.api.scripted import SILENCE, app_of, chat_prompt, serving, until


def prompt_of(backend, *turns):
    return chat_prompt(backend.served, [{"role": role, "content": content} for role, content in turns])


@pytest.mark.parametrize("form", ["http://{}", "http://{}/v1/", "{}"])
async def test_one_answer(url, backend, capsys, form):
    await asyncio.to_thread(chat, form.format(url.removeprefix("http://")), "Hi", "Be brief")
    assert capsys.readouterr().out == "Hello there.\n"
    assert [job.prompt for job in backend.jobs] == [prompt_of(backend, ("system", "Be brief"), ("user", "Hi"))]


async def test_piped_lines_are_turns_of_one_conversation(url, backend, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffcafé\r\n\r\ntwo".encode())))
    await asyncio.to_thread(chat, url)
    assert capsys.readouterr().out == "Hello there.\n" * 2
    assert backend.jobs[1].prompt == prompt_of(
        backend, ("user", "café"), ("assistant", "Hello there."), ("user", "two")
    )


async def test_model_text_is_neither_markup_nor_escapes(url, backend, capsys):
    backend.says("[bold]a[/] \x1b[2J\x9b\r\n\t🦩")
    await asyncio.to_thread(chat, url, "Hi")
    assert capsys.readouterr().out == "[bold]a[/] \\x1b[2J\\x9b\n\t🦩\n"


@pytest.mark.parametrize("before", [[], [Admitted(0), Tokens([100])]])
async def test_servers_error_is_passed_on(url, backend, before):
    backend.follows(*before, RequestError("worker_lost", "The worker has gone"))
    with pytest.raises(BatonError, match="The worker has gone"):
        await asyncio.to_thread(chat, url, "Hi")


async def test_chat_and_the_benchmark_send_the_first_key(backend, capsys, monkeypatch):
    async with serving(app_of(backend, api_keys="one")) as url:
        with pytest.raises(BatonError, match=r"401.*BATON_API_KEYS"):
            await asyncio.to_thread(chat, url, "Hi")
        monkeypatch.setenv("BATON_API_KEYS", "one,two")
        await asyncio.to_thread(chat, url, "Hi")
        assert capsys.readouterr().out == "Hello there.\n"
        async with connect(url, None) as client:
            assert client.model == backend.served.card.name


def test_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(BatonError, match=f"Nothing answers at {url}"):
            chat(url, "Hi")


async def test_in_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_leaves(url, backend):
    backend.follows(Admitted(0), Tokens(backend.served.encode_text("Once upon")), SILENCE)
    keyboard, terminal = pty.openpty()
    program = (
        "import signal, sys; from baton_cli.chat import chat;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); chat(sys.argv[1])"
    )
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-uc", program, url, stdin=terminal, stdout=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(60):
            os.write(keyboard, b"one\n")
            await process.stdout.readuntil(b"Once upon")
            process.send_signal(signal.SIGINT)
            await until(lambda: backend.closed == 1)
            backend.says("The end")
            os.write(keyboard, b"two\n")
            await process.stdout.readuntil(b"The end\n> ")
            os.write(keyboard, b"\x04")
            assert await process.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        os.close(keyboard)
        os.close(terminal)
    assert backend.jobs[1].prompt == prompt_of(backend, ("user", "one"), ("assistant", "Once upon"), ("user", "two"))
