"""Chat templates render as in transformers, in the router and in `shardfleet tokenizer`."""

import json

import pytest

import reference
from reference.models import edit_json
from reference.templates import CONVERSATIONS, TOOLS, VARIANTS
from support import free_ports, wait_until
from support.reflection import TOKENIZER, ReflectionClient

EXPECTED = reference.load("templates")["variants"]


def start_tokenizer(services, model, listen="127.0.0.1:0"):
    process = services.start("tokenizer", "--model-id", model, "--listen", listen)
    return process, process.event("listening", role="tokenizer")["address"]


def prompt_tokens(client, messages):
    reply = client.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    return reply.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("name", VARIANTS)
def test_templates_render_byte_for_byte(services, smol, tmp_path, name):
    _, address = start_tokenizer(services, VARIANTS[name].write(smol, tmp_path))
    tools = json.dumps(TOOLS) if VARIANTS[name].tools else ""
    with ReflectionClient(address, TOKENIZER) as client:
        for messages, expected in zip(CONVERSATIONS, EXPECTED[name], strict=True):
            chat = {"messages_json": json.dumps(messages), "tools_json": tools, "add_generation_prompt": True}
            assert client.call("Encode", chat=chat) == {"rendered": expected["text"], "ids": expected["ids"]}


def test_the_router_passes_whole_messages_to_the_template(services, smol, tmp_path):
    client = services.serve(VARIANTS["own-file"].write(smol, tmp_path)).ready()
    counts = [prompt_tokens(client, messages) for messages in CONVERSATIONS]
    assert counts == [len(expected["ids"]) for expected in EXPECTED["own-file"]]


def test_without_a_template_only_chat_fails(services, smol_copy):
    edit_json(smol_copy / "tokenizer_config.json", drop=("chat_template",))
    process = services.serve(smol_copy)
    client = process.ready()
    assert any(event["level"] == "WARN" and "template" in event["message"] for event in process.events)
    assert "template" in client.chat("Hi").json(400)["error"]["message"]
    assert len(client.complete("Hi", 2).ids) == 2


def test_a_broken_template_is_reported_at_start(services, smol_copy):
    edit_json(smol_copy / "tokenizer_config.json", chat_template="{% for message in messages %}")
    assert "template" in services.serve(smol_copy).refusal()


def test_the_service_decodes_without_splitting_characters(services, smol, tokenizer):
    text = "a 猫🦀한 b"
    with ReflectionClient(start_tokenizer(services, smol)[1], TOKENIZER) as client:
        ids = client.call("Encode", text={"text": text})["ids"]
        pieces = [reply["text"] for reply in client.stream("DecodeStream", *({"ids": [token]} for token in ids))]
        assert client.call("Decode", ids=ids)["text"] == text
    assert ids == tokenizer.encode(text).ids
    assert (len(pieces), "".join(pieces)) == (len(ids) + 1, text)


def test_the_router_uses_the_service_and_outlives_it(services, server, smol):
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    service, address = start_tokenizer(services, smol, listen)
    client = services.serve(smol, "--tokenizer-url", f"http://{address}").ready()

    def choices(each):
        return each.chat("Name a colour: 猫", max_tokens=12).json()["choices"]

    assert choices(client) == choices(server)
    service.kill()
    assert "tokenizer" in client.chat("Hi", max_tokens=1).json(503)["error"]["message"]
    wait_until(lambda: client.health() == 503, "health to fail")
    start_tokenizer(services, smol, listen)
    wait_until(lambda: client.health() == 200, "health to return")
    wait_until(lambda: client.chat("Hi", max_tokens=1).status == 200, "the router to reconnect")
