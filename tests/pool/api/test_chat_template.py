"""The `chatTemplate` setting as the path of a file."""

import pytest

from baton.utils.errors import BatonError
from baton.worker.frontend.chat_template import read_chat_template
from tests.support.checkpoints import CHAT_TEMPLATE, tiny_checkpoint
from tests.support.pool import Server, running_pool


def test_a_router_gets_the_file_from_its_workers(tmp_path):
    model, path = tiny_checkpoint(tmp_path / "model"), tmp_path / "chat.jinja"
    path.write_bytes(b"\xef\xbb\xbfFrom a file\r\n" + CHAT_TEMPLATE.encode())
    with running_pool(model, tmp_path, transport="tcp", forked=True, chat_template=str(path)) as pool:
        path.unlink()
        fields = {"model": "model", "max_tokens": 4, "temperature": 0}
        chat = pool.router.client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **fields)
        prompt = "From a file\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        plain = pool.router.client.completions.create(prompt=prompt, **fields)
    assert (chat.usage.prompt_tokens, chat.choices[0].message.content) == (
        plain.usage.prompt_tokens,
        plain.choices[0].text,
    )


@pytest.mark.parametrize("template", ["/templates/missing.jinja", "{{ bos_token }}Hello"])
def test_a_worker_does_not_start_without_a_usable_template(numbered_model, tmp_path, template):
    with Server("serve", tmp_path, model=numbered_model, forked=True, chat_template=template) as server:
        assert server.process.wait(30) == 1
        assert "chatTemplate" in server.log() and "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "neither Jinja text nor a file"),
        (b"", "ignores the messages"),
        (b"{{ messages | length }}", "ignores the messages"),
        (b"{% for %}", "is broken"),
        (b"\xff{{ messages }}", "not UTF-8"),
        (b"{{ messages }}" * 100_000, "larger than 1 MiB"),
    ],
    ids=["folder", "empty", "counts", "broken", "binary", "large"],
)
def test_a_bad_file_is_named_with_its_error(tmp_path, content, reason):
    path = tmp_path / "chat.jinja"
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(BatonError, match=rf"chat\.jinja.*{reason}"):
        read_chat_template(str(path))
