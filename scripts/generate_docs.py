"""Fills in the generated parts of docs/reference from the code. Run it after changing a field, flag, metric or alert.

A page marks such a part with `<!-- generated: NAME -->` and `<!-- end generated -->`. `PARTS` has the names.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import typer.main
import yaml
from pydantic import BaseModel

from baton.config.settings import ApiSettings, RouterSettings, ServerSettings, WorkerSettings
from baton.config.spec import PoolSpec
from baton_cli.commands import app
from baton_operator import crd
from baton_operator.settings import OperatorSettings

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/baton"
_PART = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
_METRIC_TYPE = re.compile("Counter|Gauge|Histogram")
_PODS = ("prefill", "decode", "router")

Schema = dict[str, Any]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _fields(schema: Schema, definitions: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """A JSON schema's leaf fields by dotted path, required ones first. A list is followed by its items' fields."""

    def resolve(field: Schema) -> Schema:
        field = next((each for each in field.get("anyOf", []) if each.get("type") != "null"), {}) | field
        return {**definitions.get(field.get("$ref", "").rpartition("/")[2], {}), **field}

    required = schema.get("required", [])
    for name, declared in sorted(schema["properties"].items(), key=lambda each: each[0] not in required):
        field = resolve(declared)
        if "properties" in field:
            yield from _fields(field, definitions, f"{prefix}{name}.")
            continue
        yield prefix + name, field | {"is_required": name in required}
        if "$ref" in field.get("items", {}):
            yield from _fields(resolve(field["items"]), definitions, f"{prefix}{name}[].")


def _describe(field: Schema) -> tuple[str, str]:
    """A field's default, and its description followed by the values that it takes."""
    text = " ".join(field["description"].split())
    if choices := field.get("enum"):
        text += f" One of {', '.join(map(_code, choices))}."
    elif field.get("maximum", 2**31) < 2**31 - 1:
        text += f" From {field['minimum']:,g} to {field['maximum']:,g}."
    elif "maxItems" in field:
        text += f" At most {field['maxItems']}."
    if field["is_required"]:
        return "required", text
    default = field.get("default")
    return "" if default in (None, "", [], {}) or "Default:" in text else _code(default), text


def _spec_fields() -> dict[str, tuple[str, str]]:
    schema = PoolSpec.model_json_schema()
    return {path: _describe(field) for path, field in _fields(schema, schema["$defs"])}


def _spec() -> str:
    rows = [(_code(path), *cells) for path, cells in _spec_fields().items() if not path.startswith(_PODS)]
    return _table(("Field", "Default", "Meaning"), rows)


def _pod_spec() -> str:
    """A field that is the same under prefill, decode and router gets one row."""
    owners: dict[tuple[str, str, str], list[str]] = {}
    for path, cells in _spec_fields().items():
        owner, _, name = path.partition(".")
        if owner in _PODS:
            owners.setdefault((_code(name), *cells), []).append(owner)
    rows = [(name, ", ".join(under), *cells) for (name, *cells), under in owners.items()]
    return _table(("Field", "Under", "Default", "Meaning"), rows)


def _status() -> str:
    status = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    rows = []
    for name, field in status["properties"].items():
        inner = [f"`{key}`: {each['description']}" for key, each in field.get("properties", {}).items()]
        rows.append((_code(name), "<br>".join([field["description"], *inner])))
    return _table(("Field", "Meaning"), rows)


def _settings(settings: type[BaseModel], inherited_from: type[BaseModel] = BaseModel) -> str:
    schema = settings.model_json_schema()
    rows = [
        (_code(name), *_describe(field))
        for name, field in _fields(schema, schema.get("$defs", {}))
        if inherited_from is BaseModel or name not in inherited_from.model_fields
    ]
    return _table(("Setting", "Default", "Meaning"), rows)


def _commands() -> str:
    group: Any = typer.main.get_command(app)
    sections = []
    for name, command in group.commands.items():
        if command.hidden:
            continue
        rows = []
        for each in command.params:
            if not each.hidden:
                spelling = ", ".join(map(_code, each.opts)) if each.opts[0][0] == "-" else _code(each.name.upper())
                default = "required" if each.required else "" if each.default is None else _code(str(each.default))
                rows.append((spelling, default, each.help))
        sections.append(f"### `baton {name}`\n\n{command.help}\n\n{_table(('Argument', 'Default', 'Meaning'), rows)}")
    return "\n".join(sections)


def _declared_metrics(path: Path) -> Iterator[tuple[str, str, str]]:
    """Finds each call or tuple in which a metric's name is followed by its help text.

    The source is parsed and not run, since some metrics exist only in a worker that has loaded a model.
    """
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        items = node.args if isinstance(node, ast.Call) else node.elts if isinstance(node, ast.Tuple) else []
        texts = [each.value for each in items if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        meaning = next((text for text in texts if " " in text), None)
        if meaning and re.fullmatch(r"baton_\w+", texts[0]):
            found = _METRIC_TYPE.search(ast.unparse(node)) or _METRIC_TYPE.search(_loops_over(node, tree))
            assert found, f"{path}: the type of {texts[0]} is not stated"
            yield texts[0] + "_total" * (found[0] == "Counter"), found[0].lower(), meaning


def _loops_over(row: ast.AST, tree: ast.AST) -> str:
    """The source of the loops over the named table that holds `row`."""
    tables = [node for node in ast.walk(tree) if isinstance(node, ast.Assign) and row in ast.walk(node)]
    names = {ast.unparse(table.targets[0]) for table in tables}
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For)]
    return "".join(ast.unparse(each) for each in loops if names & set(re.findall(r"\w+", ast.unparse(each.iter))))


def _metrics(folder: str) -> str:
    found = sorted(metric for path in (ROOT / folder).rglob("*.py") for metric in _declared_metrics(path))
    return _table(("Metric", "Type", "Meaning"), [(_code(name), kind, meaning) for name, kind, meaning in found])


def _alerts() -> str:
    def prose(text: str) -> str:
        text = re.sub(r"\{\{ \$value.*?\}\}", "*N*", text.replace("$NAME", "*name*"))
        return re.sub(r"\{\{ \$labels\.(\w+) \}\}", r"*\1*", text)

    rows = [
        (
            _code(rule["alert"]),
            rule["labels"]["severity"],
            rule["for"],
            *(prose(rule["annotations"][part]) for part in ("summary", "description")),
        )
        for rule in yaml.safe_load((CHART / "files/alerts.yaml").read_text(encoding="utf-8"))
    ]
    return _table(("Alert", "Severity", "For", "Summary", "What to do"), rows)


def _chart_values() -> str:
    return f"```yaml\n{(CHART / 'values.yaml').read_text(encoding='utf-8')}```\n"


PARTS: dict[str, Callable[[], str]] = {
    "spec": _spec,
    "pod spec": _pod_spec,
    "status": _status,
    "commands": _commands,
    "server settings": partial(_settings, ServerSettings),
    "api settings": partial(_settings, ApiSettings, ServerSettings),
    "worker settings": partial(_settings, WorkerSettings, ApiSettings),
    "router settings": partial(_settings, RouterSettings, ApiSettings),
    "operator settings": partial(_settings, OperatorSettings, ServerSettings),
    "request metrics": partial(_metrics, "lib/baton/telemetry"),
    "router metrics": partial(_metrics, "router"),
    "worker metrics": partial(_metrics, "lib/baton/worker"),
    "operator metrics": partial(_metrics, "operator"),
    "alerts": _alerts,
    "chart values": _chart_values,
}


def regenerate(page: str) -> str:
    """The text of a page, with each generated part made anew."""
    return _PART.sub(lambda part: f"{part[1]}\n{PARTS[part[2]]()}\n{part[3]}", page)


if __name__ == "__main__":
    for path in sorted((ROOT / "docs/reference").rglob("*.md")):
        if (new := regenerate(old := path.read_text(encoding="utf-8"))) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Updated {path.relative_to(ROOT)}")
