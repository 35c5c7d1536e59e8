"""Checks seeded answers to random schemas with the jsonschema package: schemas.py URL KEY"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai

ANSWERS = 200
client = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2], max_retries=0)
NODE = {
    "type": "object",
    "properties": {"id": {"enum": [1, 2]}, "next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}},
    "required": ["id"],
}


def scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["integer", "null"], "minimum": low, "exclusiveMaximum": low + rng.randint(1, 900)},
            {"type": "integer", "multipleOf": rng.randint(2, 9), "minimum": 0, "maximum": 500},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2.5},
            {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 20)},
            {"type": "string", "pattern": rng.choice([r"^[A-Z]{2}-\d{3}$", r"^(é|\\|\"){1,4}$"])},
            {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
            {"enum": rng.sample(["red", "a b", "é🦙", 'say "no"', 3, None, [1]], 3)},
            {"const": {"fixed": low}},
            {"$ref": "#/$defs/node"},
        ]
    )


def members(rng, depth):
    names = rng.sample(["name", "age", "type", "properties", "größe", "a/b"], rng.randint(1, 4))
    closed = {"additionalProperties": False} if rng.random() < 0.5 else {}
    properties = {name: value(rng, depth + 1) for name in names}
    return {"type": "object", "properties": properties, "required": names[: rng.randint(1, 4)], **closed}


def value(rng, depth):
    match rng.randrange(12) if depth < 3 else None:
        case 0:
            return members(rng, depth)
        case 1:
            return {
                "type": "array",
                "items": value(rng, depth + 1),
                "minItems": rng.randint(0, 2),
                "maxItems": 3,
            }
        case 2:
            return {"type": "array", "prefixItems": [scalar(rng), scalar(rng)], "items": False, "minItems": 2}
        case 3:
            return {"anyOf": [value(rng, depth + 1), value(rng, depth + 1)]}
        case 4:
            return {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": rng.randint(3, 99)}]}
        case _:
            return scalar(rng)


def is_validated(seed):
    """Every other answer is the arguments of a required call. False if it ends with `length`."""
    schema = {**members(random.Random(seed), 0), "$defs": {"node": NODE}}
    if seed % 2:
        tool = {"type": "function", "function": {"name": "record", "parameters": schema}}
        options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    else:
        options = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    messages = [{"role": "user", "content": "Make up a record in JSON."}]
    [choice] = client.chat.completions.create(
        model="any", messages=messages, seed=seed, max_tokens=200, **options
    ).choices
    if choice.finish_reason == "length":
        return False
    text = choice.message.tool_calls[0].function.arguments if seed % 2 else choice.message.content
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    return True


with ThreadPoolExecutor(4) as pool:
    validated = sum(pool.map(is_validated, range(ANSWERS)))
print(f"{validated} of {ANSWERS} answers are valid, and the others ended with length")
assert validated > ANSWERS * 0.75
