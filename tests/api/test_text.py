"""Text goes in and comes out whole: start tokens, split characters, spaces, stop strings and end tokens."""

import pytest
from tokenizers import Tokenizer

from reference import small_tokenizers
from reference.models import edit_json
from reference.random_llama import TINY
from support import digits

WIDE = "猫🦀한"


def both_ways(client, prompt, max_tokens, **fields):
    """The reply, which must be the same streamed and not, and the stream's pieces."""
    stream = client.stream(prompt, max_tokens, **fields)
    whole = client.complete(prompt, max_tokens, **fields)
    assert stream.result() == whole
    return whole, stream.pieces


def forcing(ids):
    return dict.fromkeys(ids, 100)


def test_a_start_token_is_never_doubled(services, server, smol_copy):
    single = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    prepend = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    edit_json(smol_copy / "tokenizer.json", post_processor=prepend)
    edited = services.serve(smol_copy).ready()
    stock_count, count = (each.chat("Hi", max_tokens=1).json()["usage"]["prompt_tokens"] for each in (server, edited))
    assert count == stock_count
    assert [each.complete("12345", 1).usage["prompt_tokens"] for each in (server, edited)] == [5, 6]


def test_saved_truncation_and_padding_are_cleared(services, smol_copy):
    truncation = {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_id": 2,
        "pad_type_id": 0,
        "pad_token": "<|im_end|>",
    }
    edit_json(smol_copy / "tokenizer.json", truncation=truncation, padding=padding)
    client = services.serve(smol_copy).ready()
    assert [client.complete(digits(count, 0), 1).usage["prompt_tokens"] for count in (100, 5)] == [100, 5]


def test_characters_that_span_tokens_arrive_whole(server, tokenizer):
    ids = tokenizer.encode(WIDE).ids
    assert len(ids) > 2 * len(WIDE)
    whole, pieces = both_ways(server, WIDE * 8, 2 * len(ids), logit_bias=forcing(ids))
    assert whole.text == WIDE * 2
    assert not any("\ufffd" in piece for piece in pieces)


@pytest.mark.parametrize("limit", [1, 2, 4, 7])
def test_a_character_cut_by_the_limit_is_no_error(server, tokenizer, limit):
    whole, _ = both_ways(server, WIDE * 8, limit, logit_bias=forcing(tokenizer.encode(WIDE).ids))
    assert whole.finish_reason == "length"
    assert tokenizer.decode(whole.ids).endswith("\ufffd")
    assert whole.text == tokenizer.decode(whole.ids)


def test_bytes_in_any_order_decode_as_they_would_together(services, tiny):
    client, decoder = services.serve(tiny).ready(), Tokenizer.from_file(str(tiny / "tokenizer.json"))
    for seed in range(10):
        whole, _ = both_ways(client, "abc", 100, temperature=5, seed=seed)
        assert whole.text == decoder.decode(whole.ids)


def test_a_completion_keeps_its_leading_space(server, tokenizer):
    prompt = "The capital of France is"
    whole, _ = both_ways(server, prompt, 8)
    assert whole.text.startswith(" Paris")
    assert prompt + whole.text == tokenizer.decode(tokenizer.encode(prompt).ids + whole.ids)


@pytest.mark.parametrize(("piece", "text"), [("▁Paris", " Paris"), ("▁", " ")])
def test_a_metaspace_completion_keeps_its_leading_spaces(services, tmp_path, piece, text):
    small_tokenizers.write(TINY.write(tmp_path), small_tokenizers.metaspace())
    metaspace, prompt = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "The capital of France is"
    whole, _ = both_ways(
        services.serve(tmp_path).ready(), prompt, 4, logit_bias=forcing([metaspace.token_to_id(piece)])
    )
    assert metaspace.decode(whole.ids) != text * 4, "decoding the reply alone should lose a space"
    assert whole.text == text * 4
    assert prompt + whole.text == metaspace.decode(metaspace.encode(prompt).ids + whole.ids)


def test_no_part_of_a_stop_string_is_sent(server):
    whole, _ = both_ways(server, "1, 2, 3,", 20, stop=" 5, 6")
    assert (whole.text, whole.finish_reason) == (" 4,", "stop")


def test_text_held_for_a_stop_string_is_flushed_at_the_limit(server):
    whole, _ = both_ways(server, "1, 2, 3,", 5, stop=[" 5, X"])
    assert (whole.text, whole.finish_reason) == (" 4, 5", "length")


def test_a_stop_string_may_begin_and_end_inside_a_token(server):
    whole, _ = both_ways(server, "The capital of France is", 8, stop=["never", "ari"])
    assert (whole.text, whole.finish_reason) == (" P", "stop")


def test_every_listed_end_token_ends_a_reply(services, smol_copy):
    full_stop = 30
    edit_json(smol_copy / "config.json", eos_token_id=[0, 2])
    edit_json(smol_copy / "generation_config.json", eos_token_id=[2, full_stop])
    client = services.serve(smol_copy).ready()
    reply = client.chat("Write three sentences about the sea.", max_tokens=200).json()["choices"][0]
    assert reply["finish_reason"] == "stop"
    assert "." not in reply["message"]["content"].removesuffix(".")
    ended = client.complete("Hello", 5, ignore_eos=False, logit_bias=forcing([0]))
    assert (ended.finish_reason, ended.usage["completion_tokens"]) == ("stop", 1)
