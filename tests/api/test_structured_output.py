"""Grammars: every spelling, many schemas, hostile ones, and streams that are interrupted."""

import json
import os
import re
import signal

import jsonschema
import pytest

from support import digits, in_parallel, procfs, schemas
from support.client import ENDLESS

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PHONE = r"\d{3}/[0-9]{2}"
SUMS_LARK = 'start: sum\nsum: DIGIT | "(" sum "+" DIGIT ")"\nDIGIT: /[0-9]/'
SUMS_GBNF = '# Sums\nroot ::= one-digit | "(" root "+" one-digit gap ")"\none-digit ::= [0-9]\ngap ::= | " "{1,2}'
SUMS = r"\(*\d(\+\d {0,2}\))*"
LONG = {"guided_regex": r"([a-z]{3}-[0-9]{2} ){24}", "temperature": 1, "seed": 3, "logprobs": 1}


@pytest.fixture(scope="module")
def noise(module_services, tiny):
    """Its model has no sense, so any order in a reply comes from the grammar."""
    return module_services.serve(tiny).ready()


def is_person(text):
    return jsonschema.Draft202012Validator(PERSON).is_valid(json.loads(text))


def matches(pattern):
    return lambda text: re.fullmatch(pattern, text)


def say(client, **fields):
    (choice,) = client.chat("Hi", **{"temperature": 1, "seed": 1, "max_tokens": 400, **fields}).json()["choices"]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "is_valid"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}}, is_person),
        ({"response_format": {"type": "json", "value": PERSON}}, is_person),
        ({"response_format": {"type": "regex", "value": PHONE}}, matches(PHONE)),
        ({"structured_outputs": {"json": json.dumps(PERSON)}}, is_person),
        ({"structured_outputs": {"regex": PHONE}}, matches(PHONE)),
        ({"structured_outputs": {"choice": ["a.b (c)", "猫|\n"]}}, lambda text: text in ("a.b (c)", "猫|\n")),
        ({"structured_outputs": {"grammar": SUMS_LARK}}, matches(SUMS)),
        ({"guided_json": PERSON, "ignore_eos": True}, is_person),
        ({"guided_regex": PHONE}, matches(PHONE)),
        ({"guided_choice": ["yes", "no"]}, matches("yes|no")),
        ({"guided_grammar": SUMS_GBNF}, matches(SUMS)),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_each_spelling_confines_the_reply(noise, fields, is_valid):
    for seed in range(4):
        text, reason = say(noise, seed=seed, **fields)
        assert reason == "stop"
        assert is_valid(text), text


def test_json_mode_gives_objects(noise):
    closing = dict.fromkeys(noise.post("/tokenize", {"prompt": '"}]'}).json()["tokens"], 15)
    fields = {"response_format": {"type": "json_object"}, "temperature": 5, "logit_bias": closing}
    objects = [
        json.loads(text) for text, reason in (say(noise, seed=n, **fields) for n in range(12)) if reason == "stop"
    ]
    assert all(isinstance(each, dict) for each in objects)
    assert any(objects)


@pytest.mark.parametrize(
    ("grammar", "is_valid"),
    [
        ({"type": "json", "value": PERSON}, is_person),
        ({"type": "json_object", "value": json.dumps(PERSON)}, is_person),
        ({"type": "json_schema", "value": {"name": "p", "schema": PERSON}}, is_person),
        ({"type": "regex", "value": PHONE}, matches(PHONE)),
    ],
)
def test_tgi_grammars(noise, grammar, is_valid):
    parameters = {"grammar": grammar, "max_new_tokens": 400, "do_sample": True, "seed": 1}
    assert is_valid(noise.post("/generate", {"inputs": "Hi", "parameters": parameters}).json()["generated_text"])


def test_200_seeded_schemas_validate_or_reach_the_limit(noise):
    def finishes(seed):
        schema = schemas.schema(seed)
        text, reason = say(noise, seed=seed, guided_json=schema, max_tokens=250)
        if reason != "length":
            jsonschema.validate(json.loads(text), schema)
        return reason == "stop"

    assert sum(in_parallel(finishes, range(200), workers=8)) > 150


def test_characters_that_span_tokens_stream_whole(server):
    stream = server.stream("Hi", 20, guided_regex="猫🦀한")
    assert (stream.result().text, stream.received.finish_reason) == ("猫🦀한", "stop")
    assert len(stream.received.ids) > 4
    assert server.complete("Hi", 1, guided_regex="猫🦀한").finish_reason == "length"


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def test_costly_grammars_are_served_or_refused_beside_a_stream(noise):
    cycle = {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}
    expected = noise.complete("Hi", 50)
    with noise.stream("Hi", ENDLESS) as beside:
        beside.wait_for_tokens(1)
        for fields, named in [
            ({"guided_json": nested(200)}, "127 levels"),
            ({"guided_json": nested(120)}, "guided_json"),
            ({"guided_json": cycle}, "guided_json"),
            ({"guided_regex": "[ab]*a[ab]{30}"}, "guided_regex"),
            ({"guided_regex": "(((a{99}){99}){99}){99}"}, "guided_regex"),
        ]:
            reply = noise.chat("Hi", max_tokens=40, **fields)
            assert reply.status == 200 or named in reply.json(400)["error"]["message"]
        assert beside.wait_for_tokens(50).received.ids[:50] == expected.ids
    assert noise.replica()["restarts"] == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "(a"}, "`guided_regex` is not a usable grammar"),
        ({"guided_json": {"type": "colour"}}, "`guided_json` is not a usable grammar"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"const": "x" * 600_000}}, "at most 524288"),
        ({"guided_grammar": "root ::= missing"}, "no rule named missing"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "min_tokens": 5}, "min_tokens"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_event(noise, fields, words):
    assert words in noise.chat("Hi", stream=True, **fields).json(400)["error"]["message"]


def test_a_grammar_survives_preemption(services, noise, tiny):
    client = services.serve(tiny, "--max-total-tokens", 256, "--max-batch-total-tokens", 256).ready()
    body = {"prompt": [digits(20, index) for index in range(3)], "max_tokens": 200, **LONG}
    choices = client.post("/v1/completions", body).json()["choices"]
    assert client.replica()["preemptions"] > 0
    assert choices == noise.post("/v1/completions", body).json()["choices"]
    assert all(re.fullmatch(LONG["guided_regex"], choice["text"]) for choice in choices)


def test_a_grammar_survives_a_killed_shard(services, server, smol):
    process = services.serve(smol)
    client = process.ready()
    stream = client.stream("Codes:", 60, **LONG).wait_for_tokens(5)
    os.kill(process.shard_pids()[0], signal.SIGKILL)
    assert stream.count < 60
    during = client.stream("Is it?", 5, guided_choice=["yes", "no"])
    assert stream.result() == server.complete("Codes:", 60, **LONG)
    assert during.result().text in ("yes", "no")
    assert client.replica()["restarts"] == 1


def test_memory_levels_off_under_unique_schemas(services, tiny):
    process = services.serve(tiny, "--max-total-tokens", 512, "--max-batch-total-tokens", 1024)
    client = process.ready()

    def memory_after(indexes):
        in_parallel(lambda index: client.complete("Hi", 1, guided_json={"const": digits(2000, index)}), indexes, 4)
        return sum(procfs.memory(pid, "RssAnon", "VmSwap") for pid in (process.pid, *process.shard_pids()))

    settled = memory_after(range(400))
    growth = memory_after(range(400, 1400)) - settled
    print(f"grew by {growth} bytes, from {settled}")
    assert growth < 1000 * 25_000, "the allocator settles slowly, but keeping each grammar would take far more"


def test_a_rule_in_another_spelling_is_never_dropped(server):
    schema = {"type": "object", "properties": {"z": {"const": 1}}, "required": ["z"], "additionalProperties": False}
    refusal = server.chat("Hi", max_tokens=1, structured_outputs={"json_schema": schema}).json(400)
    assert refusal["error"]["param"] == "structured_outputs"
    reply = server.chat("Hi", max_tokens=60, response_format={"type": "json_object", "schema": schema}).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"z": 1}
