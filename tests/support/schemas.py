"""Seeded JSON schemas of many shapes."""

import random
from typing import Any

LEAVES: list[dict[str, Any]] = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -7, "maximum": 1200},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 500},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "maxLength": 4},
    {"enum": ["red", 'a "quote"', "猫", 3, None]},
    {"const": {"fixed": [1, "two"]}},
    {"$ref": "#/$defs/chain"},
]
CHAIN = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}


def schema(seed: int) -> dict[str, Any]:
    return {"$defs": {"chain": CHAIN}, **_shape(random.Random(seed), 3)}


def _shape(draw: random.Random, depth: int) -> dict[str, Any]:
    match draw.choice(["object", "object", "array", "tuple", "union", "leaf"]) if depth else "leaf":
        case "object":
            names = draw.sample(["id", "name", "größe", "a b", "tags"], draw.randint(1, 3))
            properties = {name: _shape(draw, depth - 1) for name in names}
            required = [name for name in names if draw.random() < 0.7]
            return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        case "array":
            return {"type": "array", "items": _shape(draw, depth - 1), "minItems": draw.randint(0, 2), "maxItems": 3}
        case "tuple":
            items = [_shape(draw, depth - 1) for _ in range(2)]
            return {"type": "array", "prefixItems": items, "items": False, "minItems": 2}
        case "union":
            return {"anyOf": [_shape(draw, depth - 1) for _ in range(2)]}
        case _:
            return draw.choice(LEAVES)
