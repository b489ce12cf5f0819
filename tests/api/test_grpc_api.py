"""The gRPC API, through a client that knows only reflection."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import reference
from reference.templates import CONVERSATIONS
from support import PATIENCE, digits
from support.client import ENDLESS
from support.reflection import GENERATION

GREEDY = {"temperature": 0}


def test_a_streamed_conversation(server, rpc):
    messages = []
    for question in ("What is the capital of France?", "Which river flows through that city?"):
        messages.append({"role": "user", "content": question})
        request = {"messages": {"messages": messages}, "sampling": GREEDY, "stopping": {"max_tokens": 40}}
        *earlier, last = pieces = list(rpc.stream("GenerateStream", request))
        whole = rpc.call("Generate", **request)
        assert len(earlier) > 2
        assert not any("finish" in piece for piece in earlier)
        assert "".join(piece["text"] for piece in pieces) == whole["text"]
        assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
        assert last["finish"]["generated_tokens"] == len(whole["tokens"])
        over_http = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 40, **GREEDY}).json()
        assert whole["text"] == over_http["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": whole["text"]})
    assert "Paris" in messages[1]["content"]
    assert "Seine" in messages[3]["content"]


def test_text_and_token_ids_are_the_same_request(rpc, tokenizer):
    ids = rpc.call("Tokenize", text="1, 2, 3,")["ids"]
    assert ids == tokenizer.encode("1, 2, 3,").ids
    options = {"sampling": GREEDY, "stopping": {"max_tokens": 20, "stop": [" 6"]}}
    reply = rpc.call("Generate", text="1, 2, 3,", **options)
    assert rpc.call("Generate", token_ids={"ids": ids}, **options) == reply
    assert (reply["text"], reply["finish"]["reason"]) == (" 4, 5,", "FINISH_REASON_STOP_STRING")


def test_tokenize_renders_messages(rpc):
    expected = reference.load("templates")["variants"]["stock"][0]["ids"]
    assert rpc.call("Tokenize", messages={"messages": CONVERSATIONS[0]})["ids"] == expected


def test_a_prompt_can_be_scored_without_generating(server, rpc):
    reply = rpc.call("Generate", text="The capital of France is", stopping={"max_tokens": 0}, logprobs={"prompt": True})
    first, *rest = reply["prompt_tokens"]
    assert (reply["tokens"], "logprob" in first) == ([], False)
    assert [token["logprob"] for token in rest] == pytest.approx(server.score([t["id"] for t in (first, *rest)]))


def test_info_and_health(rpc):
    expected = {
        "model": "smol",
        "dtype": "bfloat16",
        "device": "cpu",
        "num_shard": 1,
        "max_total_tokens": 8192,
        "chat": True,
    }
    assert expected.items() <= rpc.call("Info").items()
    for service in ("", GENERATION):
        reply = health_pb2_grpc.HealthStub(rpc.channel).Check(health_pb2.HealthCheckRequest(service=service), PATIENCE)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("body", "code", "named"),
    [
        ({"text": digits(9000, 0)}, "INVALID_ARGUMENT", "9000"),
        ({}, "INVALID_ARGUMENT", "text"),
        ({"text": "Hi", "sampling": {"temperature": "NaN"}}, "INVALID_ARGUMENT", "temperature"),
        ({"token_ids": {"ids": [49152]}}, "INVALID_ARGUMENT", "49152"),
        ({"text": "Hi", "model": "other"}, "NOT_FOUND", "other"),
    ],
)
def test_errors_have_their_codes(rpc, body, code, named):
    with pytest.raises(grpc.RpcError) as caught:
        next(rpc.stream("GenerateStream", body))
    assert caught.value.code().name == code
    assert named in caught.value.details()


def test_cancelling_a_call_frees_its_work(server, rpc):
    call = rpc.open("GenerateStream", {"text": "Hi", "stopping": {"max_tokens": ENDLESS, "ignore_eos": True}})
    next(call)
    steps = server.replica()["steps"]
    call.cancel()
    server.wait_for_idle()
    assert server.replica()["steps"] - steps < ENDLESS // 10


def test_choices_share_the_prompt_and_are_those_of_http(server, rpc):
    prompts = [digits(70, "shared"), "Once"]
    request = {"prompts": {"prompts": [{"text": text} for text in prompts]}, "n": 2}
    request |= {"sampling": {"seed": 1}, "stopping": {"max_tokens": 6}}
    first = rpc.call("Generate", **request)
    choices = [first, *first["other_choices"]]
    assert [(each["index"], each["finish"]["cached_tokens"]) for each in choices] == list(enumerate([0, 64, 0, 0]))
    over_http = server.post("/v1/completions", {"prompt": prompts, "n": 2, "seed": 1, "max_tokens": 6}).json()
    pieces = list(rpc.stream("GenerateStream", request))
    streamed = ["".join(piece["text"] for piece in pieces if piece["index"] == index) for index in range(4)]
    assert [each["text"] for each in choices] == [each["text"] for each in over_http["choices"]] == streamed


def test_a_tool_round_trip(rpc):
    schema = '{"properties": {"city": {"const": "Paris"}}, "required": ["city"]}'
    turns, tools = [{"role": "user", "content": "Is it warm?"}], [{"name": "weather", "parameters_json": schema}]
    reply = rpc.call("Generate", messages={"messages": turns, "tools": tools, "required_tool": "weather"})
    (call,) = reply["tool_calls"]
    assert (call["name"], call["arguments_json"]) == ("weather", '{"city": "Paris"}')
    assert reply["finish"]["reason"] == "FINISH_REASON_TOOL_CALLS"
    turns += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "17 C"},
    ]
    after_question = rpc.call("Tokenize", messages={"messages": turns, "tools": tools})["rendered"].split("warm?")[1]
    assert "Paris" in after_question
    assert "17 C" in after_question


def test_constraints_and_reasoning(rpc):
    for constraint in [{"json_schema": '{"const": 7}'}, {"choice": {"texts": ["7"]}}, {"grammar": 'root ::= "7"'}]:
        assert rpc.call("Generate", text="Hi", constraint=constraint)["text"] == "7"
    turns = {"messages": [{"role": "user", "content": "Hi"}]}
    reply = rpc.call("Generate", messages=turns, constraint={"regex": "<think>Hm</think>Yes"})
    assert (reply["reasoning"], reply["text"]) == ("Hm", "Yes")


def test_spans_detokenize_and_fleet(rpc):
    tokenized = rpc.call("Tokenize", text="one time", return_spans=True)
    assert tokenized["spans"] == [{"start": 0, "stop": 3}, {"start": 3, "stop": 8}]
    assert rpc.call("Detokenize", ids=tokenized["ids"])["text"] == "one time"
    (model,) = rpc.call("Fleet")["models"]
    assert (model["name"], model["replicas"][0]["state"]) == ("smol", "ready")


def test_a_deadline_ends_a_call_and_frees_its_work(server, rpc):
    with pytest.raises(grpc.RpcError) as caught:
        rpc.open("Generate", {"text": "Hi", "stopping": {"max_tokens": ENDLESS, "ignore_eos": True}}, timeout=0.5)
    assert caught.value.code().name == "DEADLINE_EXCEEDED"
    steps = server.replica()["steps"]
    server.wait_for_idle()
    assert server.replica()["steps"] - steps < ENDLESS // 10
