"""The OpenAPI 3.1 document, made from the operations' own types and docstrings."""

import typing
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response

from peerloom.node.http.api.messages import Problem

API_VERSION = 1
JSON = "application/json"
MSGPACK = "application/msgpack"


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[Any], Awaitable[Any]]  # Its return type is the answer's.
    request: type | None = None
    query: tuple[tuple[str, str], ...] = ()  # Names, with their JSON types.


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def content(kind: Any) -> dict[str, Any]:
        if kind is Response:
            return {"application/octet-stream": {}}
        (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(components)
        return {JSON: {"schema": schema}, MSGPACK: {"schema": schema}}

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        parameters: list[dict[str, Any]] = [
            {"name": name, "in": "query", "schema": {"type": kind}} for name, kind in operation.query
        ]
        if "{name}" in operation.path:
            parameters.append({"name": "name", "in": "path", "required": True, "schema": {"type": "string"}})
        answer = typing.get_type_hints(operation.handler)["return"]
        paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "operationId": operation.handler.__name__,
            "summary": operation.handler.__doc__,
            "parameters": parameters,
            **({"requestBody": {"content": content(operation.request)}} if operation.request else {}),
            "responses": {
                "200": {"description": "Done.", "content": content(answer)},
                "default": {"description": "Refused.", "content": {JSON: content(Problem)[JSON]}},
            },
        }
    token = {"type": "http", "scheme": "bearer", "description": "The `token` in the home's api.json."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Peerloom local API", "version": str(API_VERSION)},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": token}},
    }
