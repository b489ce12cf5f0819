"""The OpenAI routes, on the wire and through the official client."""

import openai
import pytest

from reference.models import linked_copy, replace
from support import PATIENCE, digits, words
from support.client import ENDLESS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Say hello."}]
INPUTS = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}


@pytest.fixture(scope="module")
def official(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", http_client=direct, **options) as client:
        yield client


def error_of(reply, status=400):
    assert reply.headers.get_content_type() == "application/json"
    error = reply.json(status)["error"]
    assert {"message", "type"} <= error.keys()
    return f"{error['message']} {error.get('param')}"


def test_the_official_client_holds_a_streamed_conversation(official):
    (model,) = official.models.list()
    messages, usages = [], []
    for question in ("What is the capital of France?", "Which river flows through that city?"):
        messages.append({"role": "user", "content": question})
        request = {"model": model.id, "messages": messages, "temperature": 0, "max_tokens": 40}
        *chunks, last = official.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[0].choices[0].delta.role == "assistant"
        assert len(chunks) > 3
        assert {(chunk.id, chunk.model) for chunk in chunks} == {(last.id, "smol")}
        assert answer == official.chat.completions.create(**request).choices[0].message.content
        messages.append({"role": "assistant", "content": answer})
        usages.append(last.usage)
    assert "Paris" in messages[1]["content"]
    assert "Seine" in messages[3]["content"]
    assert usages[1].prompt_tokens_details.cached_tokens >= usages[0].prompt_tokens // 16 * 16


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"max_tokens": 200}, "stop"), ({"max_tokens": 200, "stop": "France"}, "stop"), ({"max_tokens": 2}, "length")],
)
def test_finish_reasons_are_null_until_the_last_chunk(official, fields, reason):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "smol", "messages": messages, "temperature": 0, **fields}
    *earlier, last = [
        chunk.choices[0].finish_reason for chunk in official.chat.completions.create(**request, stream=True)
    ]
    assert (set(earlier), last) == ({None}, reason)
    assert official.chat.completions.create(**request).choices[0].finish_reason == reason


def test_chat_logprobs_spell_the_reply(official):
    request = {"model": "smol", "messages": HELLO, "temperature": 0, "max_completion_tokens": 3}
    (choice,) = official.chat.completions.create(**request, logprobs=True, top_logprobs=4).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 4
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_models_are_listed_and_named(server):
    listing = server.get("/v1/models").json()
    assert (listing["object"], [(m["id"], m["object"]) for m in listing["data"]]) == ("list", [("smol", "model")])
    assert server.chat("Hi", model="smol", max_tokens=1).json()["model"] == "smol"
    assert server.chat("Hi", model="tgi", max_tokens=1).status == 200
    assert "other" in error_of(server.chat("Hi", model="other"), 404)


def test_a_model_is_retrieved_by_a_name_with_slashes(services, tiny):
    client = services.serve(tiny, "--served-model-name", "some/one").ready()
    (listed,) = client.get("/v1/models").json()["data"]
    assert client.get("/v1/models/some/one").json() == client.get("/v1/models/some%2Fone").json() == listed
    assert "other" in error_of(client.get("/v1/models/other"), 404)


def test_a_wrong_method_is_explained(server):
    reply = server.get(CHAT)
    assert ("GET" in error_of(reply, 405), reply.headers["Allow"]) == (True, "POST")


def test_null_means_absent(server):
    nulls = dict.fromkeys(["temperature", "stop", "max_tokens", "tools", "seed", "stream", "n"])
    assert server.chat("Hi", **nulls, logit_bias={2: 100}).json()["choices"][0]["finish_reason"] == "stop"


def test_text_parts_all_reach_the_prompt_and_images_are_refused(server):
    def count(content):
        return server.chat(content, max_tokens=1).json()["usage"]["prompt_tokens"]

    parts = [{"type": "text", "text": digits(20, 1)}, {"type": "text", "text": digits(30, 2)}]
    assert count(parts) - count(digits(50, 3)) in (0, 1)  # A line break may join them.
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert "takes only text" in error_of(server.chat([*parts, image]))


def test_without_a_limit_a_reply_fills_the_context(services, tiny):
    reply = services.serve(tiny, "--max-total-tokens", 512).ready().chat("Hi", logit_bias={"260": 100}).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 512)


def test_ordinary_client_defaults_are_accepted(server):
    def sample(**fields):
        return server.complete("Once upon a time", 12, **{"temperature": 1, "seed": 5, **fields}).ids

    assert sample(top_p=1) == sample(logit_bias={}) == sample() != sample(temperature=0) == sample(top_p=0)


@pytest.mark.parametrize("route", INPUTS)
def test_usage_is_one_last_chunk_and_only_on_request(server, route):
    body = {**INPUTS[route], "max_tokens": 3, "ignore_eos": True}
    usage = server.post(route, body).json()["usage"]
    *chunks, last = server.post(route, {**body, "stream": True, "stream_options": {"include_usage": True}}).events()
    assert last["choices"] == []
    assert [last["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        usage["prompt_tokens"],
        3,
        usage["prompt_tokens"] + 3,
    ]
    unasked = server.post(route, {**body, "stream": True}).events()
    assert all(chunk["choices"] and chunk.get("usage") is None for chunk in chunks + unasked)


@pytest.mark.parametrize("route", INPUTS)
def test_streams_pass_through_proxies_and_end_with_one_terminator(server, route):
    reply = server.post(route, {**INPUTS[route], "max_tokens": 3, "stream": True}, {"Accept-Encoding": "gzip, br"})
    assert reply.headers.get_content_type() == "text/event-stream"
    assert (reply.headers["X-Accel-Buffering"], reply.headers["Cache-Control"]) == ("no", "no-cache")
    assert "Content-Encoding" not in reply.headers
    assert reply.text.endswith("data: [DONE]\n\n")
    assert reply.data_lines().count("[DONE]") == 1


def test_echo_scores_every_prompt_token_even_when_it_is_cached(server, tokenizer):
    text = words(40, "echo")
    ids = tokenizer.encode(text).ids
    server.complete(text, 1)
    assert server.complete(text, 1).cached_tokens == 32
    replies = [server.complete(prompt, 0, echo=True, logprobs=1) for prompt in (text, text, ids, ids)]
    assert all(reply == replies[0] for reply in replies)
    first, *rest = replies[0].logprobs
    assert (replies[0].text, first, len(rest)) == (text, None, 39)
    assert all(value < 0 for value in rest)
    assert replies[0].usage["completion_tokens"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (COMPLETIONS, {"prompt": digits(9000, 0)}, ["9000", "819"]),
        (COMPLETIONS, {"prompt": digits(8190, 0), "max_tokens": 3}, ["8190", "8192"]),
        (COMPLETIONS, {"prompt": ""}, ["prompt"]),
        (COMPLETIONS, {"prompt": [1, 49152]}, ["49152"]),
        (COMPLETIONS, {"logit_bias": {"49152": 1}}, ["logit_bias"]),
        (COMPLETIONS, {"max_tokens": -1}, ["max_tokens"]),
        (COMPLETIONS, {"logprobs": 1000}, ["logprobs"]),
        (COMPLETIONS, {"suffix": "the end"}, ["suffix"]),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, ["role", "wizard"]),
        (CHAT, {"messages": []}, ["messages", "empty"]),
        (CHAT, {"temperature": -1}, ["temperature"]),
        (CHAT, {"temperature": "hot"}, ["temperature"]),
        (CHAT, {"top_p": 1.5}, ["top_p"]),
        (CHAT, {"frequency_penalty": 3}, ["frequency_penalty"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_bad_request_is_refused_by_name_before_any_event(server, route, fields, named, stream):
    message = error_of(server.post(route, {**INPUTS[route], **fields, "stream": stream}))
    assert all(word in message for word in named), message


@pytest.mark.parametrize("route", INPUTS)
@pytest.mark.parametrize("body", [b'{"stream": true, "prompt": ', b"", b"[]", b'{"prompt": "\xff"}'])
def test_broken_json_gets_the_error_shape(server, route, body):
    error_of(server.post(route, body))


def test_a_request_may_fill_the_context_exactly(services, tiny):
    reply = services.serve(tiny).ready().complete(digits(8190, 0), 2)
    assert (reply.usage["prompt_tokens"], len(reply.ids), reply.finish_reason) == (8190, 2, "length")


def test_choices_are_independent_repeatable_and_share_the_prompt(server):
    body = {"prompt": words(70, "choices"), "n": 3, "seed": 1, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    whole = server.post(COMPLETIONS, body).json()
    texts = [choice["text"] for choice in whole["choices"]]
    assert ([choice["index"] for choice in whole["choices"]], len(set(texts))) == ([0, 1, 2], 3)
    assert [whole["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion")] == [70, 24]
    assert server.post(COMPLETIONS, {**body, "n": 1}).json()["choices"][0]["text"] == texts[0]

    reply = server.post(COMPLETIONS, {**body, "stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = reply.events()
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    assert ["".join(piece["text"] for piece in pieces if piece["index"] == index) for index in range(3)] == texts
    assert sorted(piece["index"] for piece in pieces if piece["finish_reason"]) == [0, 1, 2]
    assert (last["usage"]["total_tokens"], reply.data_lines().count("[DONE]")) == (94, 1)


def test_a_list_of_prompts_gives_each_its_choices_in_order(server, tokenizer):
    prompts = ["1, 2, 3,", "The capital of France is"]
    expected = [prompt + server.complete(prompt, 3).text for prompt in prompts for _ in range(2)]
    for given in (prompts, [tokenizer.encode(prompt).ids for prompt in prompts]):
        body = {"prompt": given, "n": 2, "temperature": 0, "max_tokens": 3, "echo": True}
        choices = server.post(COMPLETIONS, body).json()["choices"]
        assert [(choice["index"], choice["text"]) for choice in choices] == list(enumerate(expected))


def test_best_of_returns_the_likeliest(server):
    body = {"prompt": "Once", "seed": 2, "temperature": 1, "max_tokens": 4, "ignore_eos": True}
    choices = server.post(COMPLETIONS, {**body, "n": 4, "logprobs": 0}).json()["choices"]
    choices.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = server.post(COMPLETIONS, {**body, "n": 2, "best_of": 4}).json()
    assert [choice["text"] for choice in best["choices"]] == [choice["text"] for choice in choices[:2]]
    assert best["usage"]["completion_tokens"] == 16


def test_the_models_defaults_fill_only_what_an_openai_request_leaves_out(services, tiny, tmp_path):
    replace(linked_copy(tiny, tmp_path) / "generation_config.json", '{"top_k": 1, "max_new_tokens": 2}')
    client = services.serve(tmp_path).ready()
    greedy = client.complete("Hi", 12)
    assert (
        client.complete("Hi", 12, temperature=9, seed=1) == greedy != client.complete("Hi", 12, temperature=9, top_k=0)
    )
    parameters = {"temperature": 9, "seed": 1, "max_new_tokens": 12}
    assert client.post("/generate", {"inputs": "Hi", "parameters": parameters}).json()["generated_text"] != greedy.text
    replace(tmp_path / "generation_config.json", '{"top_p": 7}')
    assert "generation_config.json: `top_p`" in services.serve(tmp_path).refusal()


def test_a_prompt_is_truncated_on_request(server):
    tail = digits(5, 1)
    assert server.complete(digits(9000, 0) + tail, 3, truncate_prompt_tokens=5) == server.complete(tail, 3)


def test_minus_one_truncates_to_what_fits(services, tiny):
    client = services.serve(tiny, "--max-total-tokens", 64).ready()
    assert client.complete(digits(99, 0), 10, truncate_prompt_tokens=-1).usage["prompt_tokens"] == 54


def test_a_cache_salt_keeps_prefixes_apart(server):
    salts = ["a", "b", None, "a"]
    assert [server.complete(words(20, "salt"), 1, cache_salt=salt).cached_tokens for salt in salts] == [0, 0, 0, 16]


def test_a_lower_priority_passes_the_queue(services, tiny):
    client = services.serve(tiny, "--max-batch-size", 1).ready()
    with client.stream("Hi", ENDLESS) as running:
        running.wait_for_tokens(1)
        with client.stream("Hi", ENDLESS) as earlier:
            client.wait_for_replica(queued=1)
            with client.stream("Hi", ENDLESS, priority=-1) as urgent:
                client.wait_for_replica(queued=2)
                running.close()
                urgent.wait_for_tokens(5)
                assert earlier.count == 0


def test_the_stop_that_matched_and_running_usage_are_reported(server):
    body = {"prompt": "1, 2, 3,", "temperature": 0, "stop": ["9", " 5"]}
    assert server.post(COMPLETIONS, body).json()["choices"][0]["stop_reason"] == " 5"
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.post(COMPLETIONS, {**body, "stream": True, "stream_options": options}).events()
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts[0], counts[-1], counts) == (1, 5, sorted(counts))


def test_tokenize_and_detokenize(server, tokenizer):
    text = "A 猫 is 12"
    expected = tokenizer.encode(text)
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert reply == {
        "count": len(expected),
        "max_model_len": 8192,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert server.post("/detokenize", {"tokens": expected.ids}).json() == {"prompt": text}
    assert "49152" in error_of(server.post("/detokenize", {"tokens": [49152]}))
    in_chat = server.post(CHAT, {"messages": HELLO, "max_tokens": 0, "return_token_ids": True}).json()
    assert server.post("/tokenize", {"messages": HELLO}).json()["tokens"] == in_chat["prompt_token_ids"]
