"""Reading API keys, and following their files."""

import os

import pytest

from baton.api.http.auth import Authenticator
from baton.config.keys import MAX_BYTES, MAX_FILES, MAX_KEY_LENGTH, MAX_KEYS, read_keys
from baton.config.settings import ApiSettings
from baton.utils.errors import BatonError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys"


def keys_in(path):
    return read_keys(ApiSettings(api_keys_file=str(path), pool_token="MARK-token\n"))[1]


@pytest.mark.parametrize(
    "text",
    ["one\nt+/o=\n", "one\nt+/o=", "\ufeffone\r\nt+/o=\r\n", "one\rt+/o=", "\n# Old, #2\n one\t\n\n\xa0t+/o= \n#\n"],
)
def test_a_file_reads_the_same_however_it_was_saved(file, text):
    file.write_bytes(text.encode())
    assert keys_in(file) == ["one", "t+/o="]


def test_a_folder_is_read_without_its_hidden_files_backups_and_folders(tmp_path):
    for name in ("b", "a", "empty", ".a.swp", "a~", "#a#"):
        (tmp_path / name).write_text("" if name == "empty" else f"key-{name}")
    (tmp_path / "old").mkdir()
    assert keys_in(tmp_path) == ["key-a", "key-b"]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "holds no key"),
        (b"\xef\xbb\xbf\r\n# MARK\r\n", "holds no key"),
        (b"one\nalice,MARK", "line 2: a key is"),
        (b"MARK # alice", "line 1: a key is"),
        (b'"MARK"', "line 1: a key is"),
        ("MARKé".encode(), "line 1: a key is"),
        ("MARK".encode("utf-16"), "saved as UTF-8"),
        (b"MARK-token", "the pool token"),
        (b"k" * (MAX_KEY_LENGTH + 1), "up to 1,024"),
        (b"k\n" * (MAX_KEYS + 1), "more than 10,000 keys"),
        (b"k" + b"\n" * MAX_BYTES, "more than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_never_quoted(file, content, named):
    file.write_bytes(content)
    with pytest.raises(BatonError, match=f"BATON_API_KEYS_FILE.*{named}") as refusal:
        keys_in(file)
    assert "MARK" not in str(refusal.value)


def test_what_is_no_file_of_keys_is_named(tmp_path, file):
    with pytest.raises(BatonError, match="holds no key"):
        keys_in(tmp_path)
    with pytest.raises(BatonError, match="No such file"):
        keys_in(file)
    os.mkfifo(file)
    with pytest.raises(BatonError, match="not a regular file"):
        keys_in(file)
    for number in range(MAX_FILES):
        (tmp_path / str(number)).touch()
    with pytest.raises(BatonError, match="more than 1,000 files"):
        keys_in(tmp_path)


def test_keys_come_from_a_variable_or_a_list(monkeypatch, file):
    assert read_keys(ApiSettings.load()) == ([], [])
    file.write_text("api_keys: [one, two]")
    monkeypatch.setenv("BATON_CONFIG_FILE", str(file))
    assert read_keys(ApiSettings.load()) == (["one", "two"], [])
    monkeypatch.setenv("BATON_API_KEYS", "three, four,\r\n")
    assert read_keys(ApiSettings.load()) == (["three", "four"], [])
    assert "three" not in ApiSettings.load().model_dump_json()


@pytest.mark.parametrize("name", ["api_keys", "api_keys_file"])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_blank_setting_is_refused(monkeypatch, file, name, in_a_file):
    file.write_text(f"{name}:\n")
    monkeypatch.setenv(*("BATON_CONFIG_FILE", str(file)) if in_a_file else (f"BATON_{name.upper()}", ""))
    with pytest.raises(BatonError, match=rf"\(BATON_{name.upper()}\): it is set, but empty"):
        read_keys(ApiSettings.load())


def test_a_file_caught_half_written_changes_nothing_and_a_bad_one_admits_none_of_its_keys(file, caplog):
    def admitted_after(*texts):
        for text in texts:
            file.write_text(text)
            keys.reread()
        return [key for key in ("", "direct", "old", "new", "n") if key.encode() in keys]

    file.write_text("old")
    keys = Authenticator(ApiSettings(api_keys="direct", api_keys_file=str(file))).api_keys
    for glimpse in ("", "n"):
        assert admitted_after(glimpse) == admitted_after("old") == ["direct", "old"]
    assert admitted_after("new", "new") == ["direct", "new"]
    assert admitted_after(*["new\nMARK MARK"] * 3) == ["direct"]
    assert caplog.text.count("line 2") == 1 and "MARK" not in caplog.text
    assert admitted_after("old", "old") == ["direct", "old"]
