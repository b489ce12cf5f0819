"""OpenAI's Responses API. Every reply and event is checked against the official client's types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from reference import scripted
from reference.scripted import ANSWER, THOUGHT
from support import wait_until
from support.chat import named_events, without_ids

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def events_of(client, **body):
    events = named_events(client.post(PATH, {**body, "stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    return events


def respond(client, **body):
    """The whole reply, after checking that a stream ends in the same and that its deltas join to its items."""
    whole = client.post(PATH, body).json()
    Response.model_validate_json(json.dumps(whole), strict=True)
    events = events_of(client, **body)
    last = events[-1]["response"]
    assert without_ids(last | {"usage": 0}) == without_ids(whole | {"usage": 0})
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for index, item in enumerate(last["output"]):
        deltas = [it for it in events if it["type"].endswith(".delta") and it["output_index"] == index]
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(delta["delta"] for delta in deltas) == text
        assert {delta["item_id"] for delta in deltas} <= {item["id"]}
    return whole


def count(client, **body):
    return client.post(f"{PATH}/input_tokens", body).json()["input_tokens"]


def test_the_events_come_in_order(agent):
    def names(**body):
        return [event["type"].removeprefix("response.") for event in events_of(agent, input="Hi", **body)]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    text = item("content_part.added", *["output_text.delta"] * 3, "output_text.done", "content_part.done")
    assert names() == ["created", "in_progress", *text, "completed"]
    thought = item(*["reasoning_text.delta"] * 2, "reasoning_text.done")
    call = item(*["function_call_arguments.delta"] * 2, "function_call_arguments.done")
    assert names(tools=[WEATHER]) == ["created", "in_progress", *thought, *call, "completed"]


def test_a_reply_has_its_items_usage_and_settings(agent):
    settings = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}, "instructions": "Help."}
    reply = respond(agent, input="Hi", **settings)
    thought, call = reply["output"]
    assert (thought["summary"], thought["content"]) == ([], [{"type": "reasoning_text", "text": THOUGHT}])
    assert (call["name"], call["arguments"], call["status"]) == ("weather", '{"city": "Paris"}', "completed")
    assert settings.items() <= reply.items()
    usage = agent.post(PATH, {"input": "Hi", **settings}).json()["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (10, 4)
    assert (
        usage["input_tokens"]
        == count(agent, input="Hi", **settings)
        > usage["input_tokens_details"]["cached_tokens"]
        > 0
    )


def test_the_length_limit_leaves_it_incomplete(agent):
    reply = respond(agent, input="Hi", tools=[WEATHER], max_output_tokens=7)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]


def test_items_become_the_prompt_that_chat_would_have(agent):
    calls = [{"type": "function_call", "call_id": id, "name": "weather", "arguments": "{}"} for id in "ab"]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "So.", "annotations": []}]},
        *calls,
        {"type": "function_call_output", "call_id": "a", "output": "one"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "two"}]},
    ]
    past = [{"id": id, "function": {"name": "weather", "arguments": "{}"}} for id in "ab"]
    messages = [
        *(
            {"role": role, "content": text}
            for role, text in [("system", "Help."), ("system", "Be brief."), ("user", "Hi")]
        ),
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": past},
        *({"role": "tool", "content": text} for text in ("one", "two")),
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER["parameters"]}}]
    chat = agent.post("/v1/chat/completions", {"messages": messages, "tools": tools, "cache_salt": "items"}).json()
    body = {"instructions": "Help.", "input": items, "tools": [WEATHER], "cache_salt": "items"}
    usage = agent.post(PATH, body).json()["usage"]
    assert usage["input_tokens"] == chat["usage"]["prompt_tokens"]
    # Only the same tokens are found in the cache, which holds whole blocks.
    assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] <= 32


def test_structured_output(server):
    class City(pydantic.BaseModel):
        name: str

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True)
    reply = client.responses.parse(model="smol", input="Name France's capital.", text_format=City, temperature=0)
    assert "Paris" in reply.output_parsed.name


def test_what_codex_sends(services, tmp_path):
    client = services.serve(scripted.write_agent(tmp_path, "apply_patch", '{"input": "*** Begin\\n+é"}')).ready()
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "x"},
    }
    group = {"type": "namespace", "name": "files", "description": "Files.", "tools": [patch, WEATHER]}
    body = {"input": [{"role": "user", "content": "Hi"}], "tools": [WEATHER, {"type": "web_search"}, group]}
    body |= {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    body |= {"reasoning": {"effort": "xhigh", "summary": "auto"}, "text": {"verbosity": "low"}}
    call = respond(client, **body)["output"][1]
    assert {"type": "custom_tool_call", "namespace": "files", "input": "*** Begin\n+é"}.items() <= call.items()
    body["input"] += [call, {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}]
    reply = client.post(PATH, body)
    assert reply.json()["output"][0]["content"][0]["text"] == ANSWER
    assert reply.headers["x-shardfleet-skipped-tools"] == "web_search"
    second = {"type": "function", "name": "weather", "namespace": "files"}
    call = respond(client, input="Hi", tools=body["tools"], tool_choice=second, temperature=0, max_output_tokens=60)[
        "output"
    ][1]
    assert second.items() <= (call | {"type": "function"}).items()


SEARCH = [{"type": "web_search"}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "a"}}, "prompt", "not supported"),
        ({"input": None}, "input", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "`image_url`"),
        ({"input": [{"type": "function_call"}]}, "input[0].name", "required"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "not stored"),
        ({"tools": SEARCH, "tool_choice": SEARCH[0]}, "tool_choice", "web_search"),
        ({"tools": SEARCH, "tool_choice": "required"}, "tool_choice", "web_search"),
        ({"tools": [*SEARCH, {"type": "function", "name": "a b"}]}, "tools[1].name", "letters"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"max_output_tokens": 9000}, "max_output_tokens", "maximum context length is 8192 tokens"),
    ],
)
def test_a_bad_request_is_refused_by_name(agent, fields, param, words):
    error = agent.post(PATH, {"input": "Hi", "stream": True, **fields}).json(400)["error"]
    assert error["param"] == param
    assert words in error["message"]


def test_a_chain_has_the_old_items_without_the_old_instructions(agent):
    first = agent.post(PATH, {"input": "Hi", "instructions": "Help.", "tools": [WEATHER]}).json()
    asked, more = {"role": "user", "content": "Hi"}, {"role": "user", "content": "And?"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    expected = count(agent, input=[asked, *first["output"], more])
    assert count(agent, input=[asked, *references, more]) == expected
    second = agent.post(PATH, {"input": "And?", "previous_response_id": first["id"]}).json()
    assert second["usage"]["input_tokens"] == expected
    whole = [asked, *first["output"], more, *second["output"], more]
    assert count(agent, input="And?", previous_response_id=second["id"]) == count(agent, input=whole)


def test_a_stored_response_is_private_to_its_key_and_can_be_deleted(services, agent_model):
    client = services.serve(agent_model, "--api-key", "one", "--api-key", "two").ready()
    own, other = (openai.OpenAI(base_url=f"{client.url}/v1", api_key=key).responses for key in ("one", "two"))
    kept, unkept = own.create(input="Hi"), own.create(input="Hi", store=False)
    assert own.retrieve(kept.id) == kept
    for asker, response in [(other, kept), (own, unkept)]:
        with pytest.raises(openai.BadRequestError) as refusal:
            asker.create(input="And?", previous_response_id=response.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.BadRequestError, match="not stored"):
            asker.create(input=[{"type": "item_reference", "id": response.output[0].id}])
        for method in (asker.retrieve, asker.delete):
            with pytest.raises(openai.NotFoundError):
                method(response.id)
    own.delete(kept.id)
    with pytest.raises(openai.NotFoundError):
        own.retrieve(kept.id)


def test_the_store_is_bounded_in_bytes_and_age(services, agent_model):
    client = services.serve(agent_model, "--response-store-bytes", 20_000).ready()
    # Equal items would be stored once.
    ids = [client.post(PATH, {"input": letter * 2000}).json()["id"] for letter in "abcdefghij"]
    assert [client.get(f"{PATH}/{id}").status for id in (ids[0], ids[-1])] == [404, 200]
    assert client.post(PATH, {"input": "Hi", "metadata": {"a": "a" * 20_000}}).json()["store"] is False
    assert client.get(f"{PATH}/{ids[-1]}").status == 200

    client = services.serve(agent_model, "--response-store-time", 0.2).ready()
    reply = client.post(PATH, {"input": "Hi"}).json()
    assert reply["store"]
    body = {"input": [{"type": "item_reference", "id": reply["output"][0]["id"]}]}
    wait_until(lambda: client.post(f"{PATH}/input_tokens", body).status == 400, "the response to expire")


def test_references_cannot_multiply_a_request_s_memory(services, agent_model):
    client = services.serve(agent_model, "--max-bytes-in-flight", 8 << 20).ready()
    item = client.post(PATH, {"input": "Hi"}).json()["output"][0]
    assert client.post(PATH, {"input": [{"id": item["id"]}] * 3000}).status == 413
