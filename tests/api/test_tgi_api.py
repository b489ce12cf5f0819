"""The routes of Text Generation Inference."""

import pytest

from support import digits

PROMPT = "The capital of France is"
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


def generate(server, inputs=PROMPT, **parameters):
    return server.post("/generate", {"inputs": inputs, "parameters": {"max_new_tokens": 8, **parameters}}).json()


def test_generate_is_greedy_and_gives_details_on_request(server):
    expected = server.complete(PROMPT, 8, logprobs=1)
    assert generate(server) == {"generated_text": expected.text}
    details = generate(server, details=True)["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 8, None)
    assert [token["id"] for token in details["tokens"]] == expected.ids
    assert [token["logprob"] for token in details["tokens"]] == pytest.approx(expected.logprobs, abs=1e-5)
    assert "".join(token["text"] for token in details["tokens"]) == expected.text


def test_a_stream_has_an_event_a_token_and_only_json(server):
    reply = server.post("/generate_stream", {"inputs": PROMPT, "parameters": {"max_new_tokens": 8, "details": True}})
    assert "[DONE]" not in reply.data_lines()
    assert reply.headers["X-Accel-Buffering"] == "no"
    *earlier, last = events = reply.events()
    assert [event["index"] for event in events] == list(range(1, 9))
    assert all(event["generated_text"] is None and event["details"] is None for event in earlier)
    assert last["generated_text"] == "".join(event["token"]["text"] for event in events)
    assert last["generated_text"] == generate(server)["generated_text"]
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 8, "seed": None, "input_length": 5}


def test_the_end_token_is_listed_but_not_in_the_text(server):
    reply = generate(server, QUESTION, max_new_tokens=200, details=True)
    last = reply["details"]["tokens"][-1]
    assert (reply["details"]["finish_reason"], last["id"], last["special"]) == ("eos_token", 2, True)
    assert "<|im_end|>" not in reply["generated_text"]


def test_a_stop_sequence_stays_in_the_text(server):
    reply = generate(server, "1, 2, 3,", max_new_tokens=20, stop=[" 5,"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" 4, 5,", "stop_sequence")


def test_sampling_reports_its_seed_and_processed_logprobs(server):
    first = generate(server, "Once upon a time", do_sample=True, details=True)
    assert generate(server, "Once upon a time", do_sample=True, details=True, seed=first["details"]["seed"]) == first
    only_choices = generate(server, top_k=1, details=True)["details"]["tokens"]
    assert [token["logprob"] for token in only_choices] == pytest.approx([0] * 8, abs=1e-6)


def test_typical_p_filters_unless_it_is_one(server):
    def sample(**parameters):
        return generate(server, "Once upon a time", max_new_tokens=24, do_sample=True, seed=1, **parameters)

    assert sample(typical_p=1) == sample() != sample(typical_p=0.2)


def test_the_prompt_can_be_returned_scored_and_truncated(server):
    assert generate(server, return_full_text=True)["generated_text"] == PROMPT + generate(server)["generated_text"]
    first, *rest = generate(server, decoder_input_details=True)["details"]["prefill"]
    assert first["logprob"] is None
    assert [token["logprob"] for token in rest] == pytest.approx(server.score([t["id"] for t in (first, *rest)]))
    assert generate(server, digits(9000, 0) + PROMPT, truncate=5) == generate(server)


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"inputs": digits(9000, 0)}, "9000"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": "Hi", "parameters": {"temperature": -1}}, "temperature"),
        ({"inputs": "Hi", "parameters": {"max_new_tokens": 0}}, "max_new_tokens"),
    ],
)
def test_a_bad_request_is_422_even_on_the_stream_route(server, route, body, named):
    error = server.post(route, body).json(422)
    assert error["error_type"] == "validation"
    assert named in error["error"]


def test_info_gives_the_limits(server):
    expected = {"model_id": "smol", "max_input_tokens": 8191, "max_total_tokens": 8192, "max_concurrent_requests": 128}
    assert expected.items() <= server.get("/info").json().items()
    assert (server.get("/health").status, server.get("/livez").status) == (200, 200)


def test_the_root_route_gives_a_list_with_the_prompt_or_a_stream(server):
    body, text = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}, generate(server)["generated_text"]
    for route in ("/", "/invocations"):
        assert server.post(route, body).json() == [{"generated_text": PROMPT + text}]
        assert server.post(route, {**body, "stream": True}).events()[-1]["generated_text"] == PROMPT + text
    assert (server.get("/").status, server.get("/ping").status) == (200, 200)


def test_invocations_also_takes_openai_bodies(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    objects = [
        server.post("/invocations", {**body, "max_tokens": 1}).json()["object"] for body in (chat, {"prompt": "Hi"})
    ]
    assert objects == ["chat.completion", "text_completion"]


def test_best_of_lists_the_losers(server):
    details = generate(server, "Once upon a time", do_sample=True, best_of=3, details=True)["details"]
    ranked = [details, *details["best_of_sequences"]]
    means = [sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in ranked]
    assert (len(means), means) == (3, sorted(means, reverse=True))
    again = generate(server, "Once upon a time", do_sample=True, seed=ranked[2]["seed"])
    assert again["generated_text"] == ranked[2]["generated_text"]


def test_replies_carry_tgis_headers(server):
    body = {"inputs": "猫 is", "parameters": {"max_new_tokens": 4}}
    headers, streamed = server.post("/generate", body).headers, server.post("/generate_stream", body).headers
    assert [(each["x-compute-type"], each["x-compute-characters"]) for each in (headers, streamed)] == [
        ("1-cpu", "4")
    ] * 2
    parts = [int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference")]
    assert sum(parts) == pytest.approx(int(headers["x-total-time"]), abs=50)
    assert int(float(headers["x-compute-time"]) * 1000) == pytest.approx(int(headers["x-total-time"]), abs=1)
    assert int(headers["x-time-per-token"]) == parts[2] // 4
    assert headers["x-generated-tokens"] == "4"


def test_tokenize_gives_byte_offsets(server, tokenizer):
    spans = server.post("/tokenize", {"inputs": "café time"}).json()
    assert [span["id"] for span in spans] == tokenizer.encode("café time").ids
    assert {key: spans[-1][key] for key in ("text", "start", "stop")} == {"text": " time", "start": 5, "stop": 10}
    reply = server.post("/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}]}).json()
    assert reply["templated_text"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert "".join(span["text"] for span in reply["tokenize_response"]) == reply["templated_text"]


def test_errors_have_tgis_types(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for fields, kind in [
        ({"tool_choice": "missing"}, "tool_error"),
        ({"chat_template_kwargs": {"tools": 1}}, "template_error"),
    ]:
        assert server.post("/chat_tokenize", {**chat, **fields}).json(422)["error_type"] == kind


def test_what_is_left_out_is_refused_by_name(server):
    for name, value in [("watermark", True), ("adapter_id", "mine"), ("best_of", 2)]:
        assert name in server.post("/generate", {"inputs": "Hi", "parameters": {name: value}}).json(422)["error"]
    assert "Vertex" in server.post("/vertex", {}).json(404)["error"]["message"]
    assert "KServe" in server.get("/v2/health/ready").json(404)["error"]["message"]
