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
