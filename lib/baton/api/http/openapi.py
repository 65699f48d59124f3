"""Builds the OpenAPI document from FastAPI's own routes and from the Endpoints."""

import re
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from baton.api.errors import STATUS, AnthropicError, ErrorReply, is_anthropic
from baton.api.http.auth import OPEN_PATHS
from baton.api.http.endpoint import Endpoint

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{}"
_DESCRIPTION = (
    "In a request, null and empty values mean absent, and unknown fields that are harmless are ignored. "
    "A token id is written without a decimal point."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_HEADERS = {"X-Request-Id": {"required": True, "schema": {"type": "string"}}}


def build_openapi(app: FastAPI, endpoints: list[Endpoint]) -> Json:
    document = get_openapi(title="Baton", version=version("baton-serving"), description=_DESCRIPTION, routes=app.routes)
    components = document.setdefault("components", {})
    components["securitySchemes"] = _KEYS
    schemas = components.setdefault("schemas", {})
    for endpoint in endpoints:
        path = endpoint.path.replace(":path}", "}")
        document["paths"].setdefault(path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"] |= _errors(path, schemas)
            for response in operation["responses"].values():
                response["headers"] = _HEADERS
            if path not in OPEN_PATHS:
                operation["security"] = [*({name: []} for name in _KEYS), {}]  # a server may have no keys
    return document


def _operation(endpoint: Endpoint, schemas: Json) -> Json:
    content = {"application/json": {"schema": _reply_schema(endpoint.reply, schemas)}}
    if endpoint.event:
        event = {"anyOf": [_reply_schema(kind, schemas) for kind in (endpoint.event, _error_type(endpoint.path))]}
        data = {"anyOf": [{"const": "[DONE]"}, {"contentMediaType": "application/json", "contentSchema": event}]}
        content["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": data}}}
    operation: Json = {"summary": endpoint.summary, "responses": {"200": {"description": "OK", "content": content}}}
    if names := re.findall(r"\{(\w+)", endpoint.path):
        required = {"in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        operation["parameters"] = [{"name": name} | required for name in names]
    if endpoint.body:
        by_model, found = models_json_schema([(endpoint.body, "validation")], ref_template=_REFERENCE.format("{model}"))
        _add(found["$defs"], schemas)
        (schema,) = by_model.values()
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return operation


def _error_type(path: str) -> type:
    return AnthropicError if is_anthropic(path) else ErrorReply


def _errors(path: str, schemas: Json) -> Json:
    codes: dict[int, list[str]] = {408: ["invalid_request"], 415: ["invalid_request"]}
    for code, status in STATUS.items():
        codes.setdefault(status, []).append(code)
    content = {"application/json": {"schema": _reply_schema(_error_type(path), schemas)}}
    return {str(status): {"description": " or ".join(codes[status]), "content": content} for status in sorted(codes)}


def _reply_schema(kind: Any, schemas: Json) -> Json:
    (schema,), found = msgspec.json.schema_components([kind], ref_template=_REFERENCE.format("{name}"))
    _add(found, schemas)
    return schema


def _add(found: Json, schemas: Json) -> None:
    for name, schema in found.items():
        if schemas.setdefault(name, schema) != schema:
            raise TypeError(f"Two types in the API are named {name}")
