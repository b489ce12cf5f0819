"""Anthropic's Messages API. Every reply and event is checked against the official client's types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from reference.scripted import ANSWER, THOUGHT
from support.chat import named_events

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
ASK = {"model": "agent", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def send(client, **fields):
    return Message.model_validate_json(json.dumps(client.post(PATH, ASK | fields).json()), strict=True)


def refusal(reply, status):
    return ErrorResponse.model_validate(reply.json(status)).error


def test_the_events_come_in_order(agent):
    events = named_events(agent.post(PATH, ASK | {"tools": [WEATHER], "stream": True}))
    start, *inner, delta, stop = (EVENT.validate_json(json.dumps(event), strict=True) for event in events)
    names = [(it.index, it.delta.type if it.type.endswith("delta") else it.type.split("_")[-1]) for it in inner]
    thought = ["start", "thinking_delta", "thinking_delta", "signature_delta", "stop"]
    call = ["start", "input_json_delta", "input_json_delta", "stop"]
    assert names == [*((0, name) for name in thought), *((1, name) for name in call)]
    assert (start.message.content, inner[5].content_block.input, stop.type) == ([], {}, "message_stop")
    assert (delta.delta.stop_reason, delta.usage.output_tokens) == ("tool_use", 10)


def test_each_reason_to_stop(agent):
    def ending(**fields):
        reply = send(agent, **fields)
        return reply.content[-1].to_dict(), reply.stop_reason, reply.stop_sequence

    assert ending(max_tokens=64_000) == ({"type": "text", "text": ANSWER}, "end_turn", None)
    assert ending(max_tokens=2) == ({"type": "text", "text": "It is 17"}, "max_tokens", None)
    assert ending(stop_sequences=["7 d"]) == ({"type": "text", "text": "It is 1"}, "stop_sequence", "7 d")
    for choice in (
        {"type": "auto"},
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "weather"},
    ):
        call, reason, _ = ending(tools=[WEATHER], tool_choice=choice)
        assert (call["input"], reason) == ({"city": "Paris"}, "tool_use")
    assert ending(tools=[WEATHER], tool_choice={"type": "none"})[1] == "end_turn"
    assert ending(tools=[WEATHER], max_tokens=7)[0]["input"] == {}
    assert send(agent, tools=[WEATHER], thinking={"type": "adaptive"}).content[0].thinking == THOUGHT


def test_blocks_become_the_prompt_that_chat_would_have(agent):
    """As Claude Code sends them. Only the same tokens are found in the cache, which holds whole blocks."""

    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    uses = [{"type": "tool_use", "id": id, "name": "weather", "input": {"city": "Rome"}} for id in "abc"]
    contents = [{"content": [text("one")]}, {"content": "two", "is_error": True}, {}]
    results = [{"type": "tool_result", "tool_use_id": id, **it} for id, it in zip("abc", contents, strict=True)]
    blocks = [
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": [text("Be brief.")]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("So."), *uses],
        },
        {"role": "user", "content": [*results, text("And?")]},
    ]
    past = [{"id": id, "function": {"name": "weather", "arguments": '{"city": "Rome"}'}} for id in "abc"]
    messages = [
        *({"role": role, "content": it} for role, it in [("system", "Help."), ("user", "Hi"), ("system", "Be brief.")]),
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": past},
        *({"role": "tool", "content": result} for result in ("one", "Error: two", "")),
        {"role": "user", "content": "And?"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER["input_schema"]}}]
    total = agent.post("/v1/chat/completions", {"messages": messages, "tools": tools}).json()["usage"]["prompt_tokens"]
    body = {"system": [text("x-anthropic-billing-header: cch=12345;"), text("Help.")], "messages": blocks}
    body |= {"tools": [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]}
    body |= {"metadata": {"user_id": "a"}, "context_management": {"edits": []}}
    reply = agent.post(f"{PATH}?beta=true", ASK | body, {"anthropic-beta": "anything"})
    usage = reply.json()["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == total
    assert usage["input_tokens"] <= 32
    assert reply.headers["x-shardfleet-skipped-tools"] == "web_search_20250305"


def test_a_last_turn_of_the_assistant_is_continued_and_a_format_is_followed(server):
    asked = {"model": "smol", "temperature": 0, "messages": [{"role": "user", "content": "Name France's capital."}]}
    begun = [*asked["messages"], {"role": "assistant", "content": "The capital of France is"}]
    assert send(server, **asked | {"messages": begun}).content[0].text.startswith(" Paris")
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    reply = send(server, **asked, output_config={"format": {"type": "json_schema", "schema": schema}, "effort": "low"})
    assert json.loads(reply.content[0].text) == {"ok": 1}


def test_an_overlong_prompt_is_counted_and_refused_in_anthropic_s_words(agent):
    body = ASK | {"messages": [{"role": "user", "content": "a" * 9000}]}
    count = agent.post(f"{PATH}/count_tokens", body | {"max_tokens": None}).json()["input_tokens"]
    assert refusal(agent.post(PATH, body), 400).message == f"prompt is too long: {count} tokens > 8191 maximum"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"messages": []}, "`messages` is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "`messages[0].role`"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "`messages[0].content[0].source` must have the `type`",
        ),
        ({"tools": [{"name": "a", "input_schema": 1}]}, "`tools[0].input_schema`"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": {"type": "any"}}, 'hosted tool "bash"'),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "chat's shape"),
        ({"messages": [{"role": "assistant", "content": "{"}], "output_format": {"schema": {}}}, "cannot continue"),
        ({"temperature": -1}, "`temperature`"),
    ],
)
def test_a_bad_request_is_refused_by_name(agent, fields, words):
    error = refusal(agent.post(PATH, ASK | fields | {"stream": True}), 400)
    assert error.type == "invalid_request_error"
    assert words in error.message


def test_keys_limits_and_their_errors(services, agent_model):
    flags = ["--api-key", "secret", "--payload-limit", 2000, "--key-requests-per-minute", 3]
    client = services.serve(agent_model, "--served-model-name", "agent", *flags).ready()
    key = {"x-api-key": "secret"}
    for headers, path, body, status, kind in [
        ({"x-api-key": "wrong"}, PATH, ASK, 401, "authentication_error"),
        (key, PATH, ASK | {"model": "claude"}, 404, "not_found_error"),
        (key, f"{PATH}/batches", ASK, 404, "not_found_error"),
        (key, PATH, ASK | {"system": "a" * 2000}, 413, "request_too_large"),
        (key, PATH, b"{", 400, "invalid_request_error"),
    ]:
        assert client.post(path, body, headers).json(status)["error"]["type"] == kind
    for keys in ({"api_key": "secret"}, {"auth_token": "secret"}):
        assert anthropic.Anthropic(base_url=client.url, **keys).messages.create(**ASK).stop_reason == "end_turn"
    assert client.post(PATH, ASK, key | {"Authorization": "Bearer placeholder"}).status == 200
    limited = client.post(PATH, ASK, key)
    assert (refusal(limited, 429).type, "retry-after" in limited.headers) == ("rate_limit_error", True)
