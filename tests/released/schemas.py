"""HTTP routes and Helm values, as facts of one line each. Both are described by JSON Schema.

Facts name a field by its path, so a schema may be renamed or split without changing any.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from support.client import Client

# The OpenAPI document does not list these.
PAGES = ("/openapi.json", "/api-doc/openapi.json", "/docs", "/ui")


@dataclass
class Field:
    types: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    required: bool = False


def walk(document: Any, schema: Any, path: str, found: dict[str, Field], open_references: tuple[str, ...] = ()) -> None:
    if reference := schema.get("$ref"):
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        if reference not in open_references:
            walk(document, target, path, found, (*open_references, reference))
        return
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, [])]
    for part in parts:
        walk(document, part, path, found, open_references)
    kinds = schema.get("type", [] if parts or schema.keys() & {"enum", "properties", "required"} else "any")
    found[path].types |= {kinds} if isinstance(kinds, str) else set(kinds)
    found[path].values |= set(map(json.dumps, schema.get("enum", [])))
    children = {f".{name}": child for name, child in schema.get("properties", {}).items()}
    children |= {"[]": schema.get("items"), ".*": schema.get("additionalProperties")}
    children |= {f"[{index}]": child for index, child in enumerate(schema.get("prefixItems", []))}
    for step, child in children.items():
        if isinstance(child, dict):
            walk(document, child, path + step, found, open_references)
    for name in schema.get("required", []):
        found[f"{path}.{name}"].required = True


def fields(document: Any, schema: Any) -> dict[str, Field]:
    found: dict[str, Field] = defaultdict(Field)
    walk(document, schema, "$", found)
    return found


def input_facts(document: Any, schema: Any) -> Iterator[str]:
    """An input may come to take more types, so each has its own line."""
    for path, found in fields(document, schema).items():
        yield from (f"{path} takes {kind}" for kind in found.types | found.values)
        if not found.required and path != "$" and path[-1] not in "]*":
            yield f"{path} may be left out"


def output_facts(document: Any, schema: Any) -> Iterator[str]:
    """A client would not expect another type in an output, so they share a line."""
    for path, found in fields(document, schema).items():
        yield f"{path} is {' or '.join(sorted(found.types))}{', always given' if found.required else ''}"
        yield from (f"{path} may be {value}" for value in found.values)


def operation_facts(document: Any, operation: Any) -> Iterator[str]:
    yield "is a route"
    for parameter in operation.get("parameters", []):
        name = f"{parameter['in']} {parameter['name']}"
        yield from (f"{name} {fact}" for fact in input_facts(document, parameter["schema"]))
    for content in operation.get("requestBody", {}).get("content", {}).values():
        yield from (f"request {fact}" for fact in input_facts(document, content["schema"]))
    for status, response in operation["responses"].items():
        yield f"answers {status}"
        for media, content in response.get("content", {}).items():
            name = status if media == "application/json" else f"{status} {media}"
            yield from (f"{name} {fact}" for fact in output_facts(document, content.get("schema", {})))


def routes(document: Any) -> set[str]:
    return {
        f"{method.upper()} {path} {fact}"
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        for fact in operation_facts(document, operation)
    }


def served_routes(client: Client) -> set[str]:
    pages = {f"GET {path} is a route" for path in PAGES if client.get(path).status == 200}
    return routes(client.get("/openapi.json").json()) | pages


def helm_values(schema: Any) -> set[str]:
    return set(input_facts(schema, schema))
