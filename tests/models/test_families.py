"""A random checkpoint of each family, saved by transformers, gives transformers' logprobs."""

import pytest

from reference import families
from reference.families import FAMILIES
from reference.models import edit_json
from support.accuracy import check_recorded
from support.process import run

# The KV cache, in f16, is the only thing that is rounded.
MEAN, WORST = 0.003, 0.02


def scores(process):
    return process.ready().score(families.prompt(100))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_with_transformers(services, tmp_path, name, shards):
    process = services.serve(families.write(name, tmp_path), "--num-shard", shards, *FAMILIES[name].flags)
    check_recorded(process.ready(), name, families.recorded(name), MEAN, WORST)
    assert "skipped tensors" not in process.log


@pytest.mark.parametrize("name", FAMILIES)
def test_the_spelling_of_transformers_4_with_defaults_left_out(services, tmp_path, name):
    family = FAMILIES[name]
    # Short steps also put a window's start in an earlier chunk.
    flags = ("--max-batch-prefill-tokens", 13, *family.flags)
    client = services.serve(families.write(name, tmp_path, family.config()), *flags).ready()
    check_recorded(client, name, families.recorded(name), MEAN, WORST)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_chatglm_layout_equals_the_same_weights_in_transformers_layout(services, tmp_path, shards):
    original = families.write_chatglm(tmp_path / "original")
    marker = tmp_path / "ran"
    (original / "modeling_chatglm.py").write_text(f"open({str(marker)!r}, 'w')")
    process = services.serve(original, "--num-shard", shards, "--trust-remote-code")
    assert scores(process) == scores(services.serve(families.write("glm", tmp_path / "glm"), "--num-shard", shards))
    assert "--trust-remote-code is not needed" in process.log
    assert "transformer.rotary_pos_emb.inv_freq" in process.log
    assert not marker.exists()


def test_longrope_picks_its_factors_once_from_the_longest_request(services, tmp_path):
    model = families.write("phi-3-short", tmp_path)
    short, long = (services.serve(model, "--max-total-tokens", total) for total in (128, 129))
    assert max(abs(a - b) for a, b in zip(scores(short), scores(long), strict=True)) > 10 * WORST
    assert ["long factors" in process.log for process in (short, long)] == [False, True]


def test_yarn_opens_the_context_that_its_factor_promises(services, tmp_path):
    config = FAMILIES["qwen2.5"].config() | {"max_position_embeddings": 128}
    client = services.serve(families.write("qwen2.5", tmp_path, config)).ready()
    assert client.get("/info").json()["max_total_tokens"] == 512
    check_recorded(client, "yarn", families.recorded("qwen2.5"), MEAN, WORST)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama-2", {"architectures": ["DeepseekV3ForCausalLM"], "kv_lora_rank": 512}, ["DeepseekV3", "Glm4MoeFor"]),
        ("qwen3", {"architectures": ["OlmoeForCausalLM"], "num_experts": 64}, ["OlmoeForCausalLM", "Qwen3MoeFor"]),
        ("qwen2", {"architectures": ["Qwen2VLForConditionalGeneration"], "vision_config": {}}, ["image", "Qwen2VL"]),
        ("qwen2", {"architectures": ["Gemma3ForConditionalGeneration"], "vision_config": {}}, ["text_config"]),
        ("qwen3", {"architectures": ["Gemma2ForCausalLM"]}, ["Gemma2ForCausalLM", "LlamaForCausalLM", "GPT2LMHead"]),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, ["hqq", "FP8", "GPTQ", "AWQ", "--quantize"]),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, ["linear_attention", "sliding_attention"]),
        ("llama-2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, ["dynamic", "yarn", "longrope"]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_is_not_implemented_is_refused_with_what_is(services, tmp_path, name, changes, named):
    edit_json(families.write(name, tmp_path) / "config.json", **changes)
    process = services.serve(tmp_path)
    log = process.refusal()
    assert all(word in log for word in named), log
    assert not process.find("started a shard")


def test_an_adapter_in_a_model_s_place_is_told_its_flag(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "serve its base model, with --lora-modules" in run("plan", tmp_path).stderr
    families.write("llama-3", tmp_path)
    assert "give that to --lora-modules" in run("plan", tmp_path).stderr
