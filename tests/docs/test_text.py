"""What the manual points to exists, and what it shows is valid."""

import importlib.util
import json
import re
import tomllib

import pytest
import typer.main
import yaml

from baton.config.manifest import read_pool
from baton.config.settings import RouterSettings, WorkerSettings
from baton.config.spec import KIND, PoolSpec
from baton_cli.commands import app
from baton_operator.settings import OperatorSettings
from scripts.generate_docs import PARTS, regenerate
from tests.docs.manual import PAGES, anchors, blocks, code, links
from tests.support.tools import ROOT

each_page = pytest.mark.parametrize("page", PAGES)
SOURCE_FOLDERS = "cli", "lib", "operator", "router", "services", "sim"


@each_page
def test_links_lead_to_files_and_headings(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(str(target.relative_to(ROOT))), link


@each_page
def test_generated_parts_are_current(page):
    text = (ROOT / page).read_text()
    assert text == regenerate(text), "Run: python scripts/generate_docs.py"


def test_every_generated_part_is_on_one_page():
    marked = [name for page in PAGES for name in re.findall(r"<!-- generated: (.*) -->", (ROOT / page).read_text())]
    assert sorted(marked) == sorted(PARTS)


def test_a_stale_part_is_replaced_and_the_rest_of_the_page_stays():
    page = regenerate("Before\n<!-- generated: spec -->\nstale\n<!-- end generated -->\nAfter\n")
    assert page.startswith("Before\n") and page.endswith("\nAfter\n")
    assert "stale" not in page and "| `model.source` | required |" in page


def test_the_metrics_and_variables_that_pages_name_exist():
    named = {text for page in PAGES if not page.startswith("docs/internals") for text in code(page)}
    tables = "".join(part() for name, part in PARTS.items() if name.endswith("metrics"))
    assert {text for text in named if re.fullmatch(r"baton_\w+", text)} == set(re.findall(r"`(baton_\w+)`", tables))
    settings = {*WorkerSettings.model_fields, *RouterSettings.model_fields, *OperatorSettings.model_fields}
    variables = {name.lower() for text in named for name in re.findall(r"\bBATON_(\w+)", text)}
    assert variables - settings == {"config_file", "api_key"}  # The second is the example of a misspelling.


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}


@each_page
def test_commands_flags_targets_and_modules_exist(page):
    commands, makefile = typer.main.get_command(app).commands, (ROOT / "Makefile").read_text()
    for text in code(page):
        if found := re.match(r"(?:\.venv/bin/)?baton ([a-z]+)(.*)", text):
            flags = {flag for parameter in commands[found[1]].params for flag in parameter.opts}
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", found[2])) <= flags | {"--help"}, text
        elif found := re.match(r"make ([a-z][\w-]*)", text):
            assert f"\n{found[1]}:" in makefile, text
        elif found := re.match(r"python -m ([\w.]+)", text):
            assert importlib.util.find_spec(found[1]), text


def test_the_page_of_the_command_names_every_command():
    named = {found[1] for text in code("docs/reference/commands.md") if (found := re.match(r"baton ([a-z]+)", text))}
    assert named == {name for name, command in typer.main.get_command(app).commands.items() if not command.hidden}


@each_page
def test_manifests_and_their_excerpts_are_valid(page, tmp_path):
    for language, text in blocks(page, "yaml", "json", "toml"):
        value = {"yaml": yaml.safe_load, "json": json.loads, "toml": tomllib.loads}[language](text)
        if language != "yaml":
            continue
        if value.get("kind") == KIND:
            (tmp_path / "pool.yaml").write_text(text)
            read_pool(tmp_path / "pool.yaml")
        elif value.keys() & {"spec", "model", "prefill", "decode", "template"}:
            excerpt = {"decode": value} if "template" in value else value.get("spec", value)
            PoolSpec.model_validate({"model": {"source": "team/model"}} | excerpt)


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/internals")])
def test_the_files_and_classes_that_the_internals_name_exist(page):
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    source, paths = "".join(path.read_text() for path in files), "\n".join(map(str, files))
    for text in code(page):
        if re.fullmatch(r"[\w/]+(/|/\w+\.py)", text):
            assert f"/{text}" in paths or (ROOT / text).exists(), text
        elif re.fullmatch(r"([A-Z]+[a-z]+)+[A-Z]*(\.\w+)?", text):
            assert all(re.search(rf"\b{name}\b", source) for name in text.split(".")), text
