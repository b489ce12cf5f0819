"""Resumable streams. Each is begun on one server and resumed on another, which shares nothing with it."""

import dataclasses
import json
import re

import grpc
import pytest

from reference.random_llama import TINY
from support.chat import function
from support.reflection import ReflectionClient

RESUMABLE = {"x-shardfleet-resumable": "true"}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
LONG = "Once upon a time, in a land very far away, " * 5
ASK = [{"role": "user", "content": LONG + "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
# A thought and then a call.
CHAT = {"messages": ASK, "tools": [function("weather", CITY)], "temperature": 0}
AGENT_REQUESTS = {
    "chat": ("/v1/chat/completions", CHAT | USAGE | {"logprobs": True}),
    "two choices": ("/v1/chat/completions", CHAT | USAGE | {"n": 2}),
    "a thought's budget": ("/v1/chat/completions", CHAT | {"thinking_token_budget": 2, "max_tokens": 20}),
    "responses": (
        "/v1/responses",
        {"input": ASK, "tools": [{"type": "function", "name": "weather"}], "temperature": 0},
    ),
    "messages": (
        "/v1/messages",
        CHAT
        | {"tools": [{"name": "weather", "input_schema": CITY}], "max_tokens": 99}
        | {"thinking": {"type": "adaptive"}},
    ),
}
# None has a seed, so none may be free to end early, or to draw tokens that make no event.
FREE = {"prompt": LONG, "max_tokens": 12, "temperature": 2, "ignore_eos": True, "return_token_ids": True}
DIGITS = {"grammar": {"type": "regex", "value": "[0-9]{99}"}}
TINY_REQUESTS = {
    "completions": ("/v1/completions", FREE | USAGE | {"echo": True}),
    "a stop string": (
        "/v1/completions",
        FREE | {"max_tokens": 99, "guided_regex": "[0-9]{4}x12x123x[0-9]+", "stop": "x123"},
    ),
    "several prompts": ("/v1/completions", FREE | USAGE | {"prompt": [LONG, "A" + LONG], "n": 2, "max_tokens": 3}),
    "tgi": (
        "/generate_stream",
        {"inputs": LONG, "parameters": {"do_sample": True, "max_new_tokens": 9, "details": True, **DIGITS}},
    ),
}


def events(client, path, body, last_id=None, headers=RESUMABLE):
    reply = client.post(path, body | {"stream": True}, headers | ({"Last-Event-ID": last_id} if last_id else {}))
    assert reply.status == 200, reply.text
    return [event for event in reply.text.split("\n\n") if event and not event.startswith(":")]


def id_of(event):
    return re.match(r"id: (\S+)\n", event)[1]


def uncached(events):
    return [re.sub(r'^id: \S+|"cached_tokens":\d+', "", event) for event in events]


def check_every_cut(first, second, path, body):
    whole = events(first, path, body)
    assert len(whole) > 5
    for at, event in enumerate(whole):
        rest, expected = events(second, path, body, id_of(event)), whole[at + 1 :]
        # A choice that had not begun reports what the second server finds in its own cache, and its ids carry that.
        has_begun = "n" not in body and not re.search(r"event: response.(created|in_progress)", event)
        assert (rest == expected) if has_begun else (uncached(rest) == uncached(expected))
    return "".join(whole)


@pytest.fixture(scope="module")
def other_agent(module_services, agent_model):
    return module_services.serve(agent_model, "--served-model-name", "agent", "--max-total-tokens", 8192).ready()


@pytest.fixture(scope="module")
def pair(module_services, tiny):
    # With one place, the second runs a request's choices in turn.
    return [module_services.serve(tiny, *flags).ready() for flags in [(), ("--max-concurrent-requests", 1)]]


@pytest.mark.parametrize("name", AGENT_REQUESTS)
def test_a_stream_resumes_inside_a_thought_or_a_call(agent, other_agent, name):
    text = check_every_cut(agent, other_agent, *AGENT_REQUESTS[name])
    assert re.search("reasoning|thinking_delta", text)
    assert "call_" in text or "budget" in name


@pytest.mark.parametrize("name", TINY_REQUESTS)
def test_a_stream_with_no_seed_resumes_after_any_event(pair, name):
    text = check_every_cut(*pair, *TINY_REQUESTS[name])
    assert ('"stop_reason":"x123"' in text) == (name == "a stop string")


def test_each_stream_has_a_seed_of_its_own_and_a_given_one_holds(pair):
    def text(body, headers):
        reply = pair[0].post("/v1/completions", body | {"stream": True}, headers)
        assert (
            ("id: sf1." in reply.text) == (reply.headers["x-shardfleet-resumable"] == "true") == (headers == RESUMABLE)
        )
        return "".join(event["choices"][0]["text"] for event in reply.events())

    assert text(FREE, RESUMABLE) != text(FREE, RESUMABLE)
    unasked = [{}, {"x-shardfleet-resumable": "false"}, {"Last-Event-ID": "42"}]
    assert len({text(FREE | {"seed": 1}, headers) for headers in [RESUMABLE, *unasked]}) == 1


def test_the_body_may_be_written_another_way_and_the_id_is_enough(pair):
    whole = events(pair[0], "/v1/completions", FREE)
    assert events(pair[1], "/v1/completions", dict(reversed(FREE.items())), id_of(whole[2]), {}) == whole[3:]


def test_an_id_is_useless_with_another_key_request_or_revision(services, tiny, tmp_path):
    flags, keyed = ("--served-model-name", "m", "--api-key", "a", "--api-key", "b"), RESUMABLE | {"x-api-key": "a"}
    revision = dataclasses.replace(TINY, seed=99).write(tmp_path)
    processes = [services.serve(model, *flags) for model in (tiny, revision)]
    same, other = (process.ready() for process in processes)
    given, body = id_of(events(same, "/v1/completions", FREE, headers=keyed)[2]), FREE | {"stream": True}
    for client, changed, headers, cause in [
        (same, {}, {"x-api-key": "b"}, "another API key"),
        (same, {"temperature": 1}, {}, "another request"),
        (same, {"stream": False}, {}, "another request"),
        (other, {}, {}, "a revision of the model"),
        (same, {}, {"Last-Event-ID": given[:20]}, "not one that this server gave"),
        (same, {}, {"Last-Event-ID": "42"}, "not one that this server gave"),
        (same, {}, {"x-shardfleet-resumable": "perhaps"}, "must be true or false"),
    ]:
        reply = client.post("/v1/completions", body | changed, keyed | {"Last-Event-ID": given} | headers)
        assert cause in reply.json(400)["error"]["message"]
    assert [processes[0].event("request", status=status).get("resumed") for status in (200, 400)] == [None, True]


def test_a_resumed_response_is_stored_under_its_first_id(agent, other_agent):
    path, body = AGENT_REQUESTS["responses"]
    whole = events(agent, path, body)
    events(other_agent, path, body, id_of(whole[4]))
    response = json.loads(whole[-1].partition("data: ")[2])["response"]
    assert other_agent.get(f"{path}/{response['id']}").json() == response


def test_grpc_resumes_by_its_token(pair):
    stopping = {"max_tokens": 5, "ignore_eos": True}
    request = {"text": LONG, "n": 2, "sampling": {"temperature": 2}, "stopping": stopping}
    with ReflectionClient(pair[0].address) as first, ReflectionClient(pair[1].address) as second:
        assert not any(piece["resume_token"] for piece in first.stream("GenerateStream", request))
        whole = list(first.stream("GenerateStream", request | {"resumable": True, "cache_salt": "grpc"}))
        assert len(whole) == 10
        for at, piece in enumerate(whole):
            again = request | {"cache_salt": "grpc", "resume_token": piece["resume_token"]}
            rest = list(second.stream("GenerateStream", again))
            # A choice that had not begun reports what this run finds in the cache.
            for each in (*rest, *whole):
                if each["index"] and "finish" in each:
                    each["finish"]["cached_tokens"] = 0
            assert [it | {"resume_token": ""} for it in rest] == [it | {"resume_token": ""} for it in whole[at + 1 :]]
        with pytest.raises(grpc.RpcError, match="`resume_token` belongs to another request") as refusal:
            list(second.stream("GenerateStream", again | {"n": 1}))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
