"""`shardfleet plan` knows the largest published models of Gemma 3, Gemma 4 and gpt-oss from their config.json."""

import pytest

from reference import families, mixed_attention
from reference.mixed_attention import FULL, MXFP4, SLIDING
from support.plans import check_cards, check_parameters, plan

GEMMA4 = {
    "model_type": "gemma4_text", "vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024,
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
    "final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision", "max_position_embeddings": 262144,
}  # fmt: skip
FIVE_TO_ONE = [SLIDING] * 5 + [FULL]
CONFIGS = {
    "gemma-3-27b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62,
            "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168,
            "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": {"model_type": "siglip_vision_model"},
    },
    "gemma-4-31B": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": {
            **GEMMA4, "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60,
            "layer_types": FIVE_TO_ONE * 10, "num_attention_heads": 32, "num_key_value_heads": 16,
            "num_global_key_value_heads": 4, "enable_moe_block": False, "num_experts": None, "top_k_experts": None,
        },
        "vision_config": {"model_type": "gemma4_vision"},
    },
    "gemma-4-26B-A4B": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": {
            **GEMMA4, "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30,
            "layer_types": FIVE_TO_ONE * 5, "num_attention_heads": 16, "num_key_value_heads": 8,
            "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
        "vision_config": {"model_type": "gemma4_vision"},
    },
    "gpt-oss-120b": {
        "architectures": ["GptOssForCausalLM"], "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "layer_types": [SLIDING, FULL] * 18, "sliding_window": 128, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 128, "num_experts_per_tok": 4,
        "max_position_embeddings": 131072, "quantization_config": MXFP4,
    },
}  # fmt: skip
# Of the text model alone.
PARAMETERS = {
    "gemma-3-27b": 27_009_346_304,
    "gemma-4-31B": 30_697_345_340,
    "gemma-4-26B-A4B": 25_233_141_790,
    "gpt-oss-120b": 116_829_156_672,
}
PACKED_PARAMETERS = {"gpt-oss-120b": 36 * 128 * 3 * 2880 * 2880}
# The windowed layers and the full ones: how many there are, their KV heads and the size of a head.
KV = {
    "gemma-3-27b": [(52, 16, 128), (10, 16, 128)],
    "gemma-4-31B": [(50, 16, 256), (10, 4, 512)],
    "gemma-4-26B-A4B": [(25, 8, 256), (5, 2, 512)],
    "gpt-oss-120b": [(18, 8, 64), (18, 8, 64)],
}


def described(folder, name):
    return families.write_config(folder, CONFIGS[name] | {"torch_dtype": "bfloat16"})


@pytest.mark.parametrize("name", CONFIGS)
def test_the_parameter_count_is_the_published_one(tmp_path, name):
    check_parameters(described(tmp_path, name), PARAMETERS[name])


@pytest.mark.parametrize(
    ("name", "gib", "shards"),
    [
        ("gemma-3-27b", 80, 1),
        ("gemma-3-27b", 24, 4),
        ("gemma-4-31B", 140, 1),
        ("gemma-4-31B", 48, 2),
        ("gemma-4-26B-A4B", 80, 1),
        ("gemma-4-26B-A4B", 24, 4),
        ("gpt-oss-120b", 80, 1),
        ("gpt-oss-120b", 24, 4),
    ],
)
def test_memory_and_shards_on_common_cards(tmp_path, name, gib, shards):
    packed = PACKED_PARAMETERS.get(name, 0)  # Of 4 bits, with a byte of scale for each 16.
    result = check_cards(described(tmp_path, name), gib, shards, 2 * (PARAMETERS[name] - packed) + packed * 4.5 / 8)
    windowed, full = (layers * 2 * max(heads // shards, 1) * size * 2 for layers, heads, size in KV[name])
    pool = result["budgets"]["max_batch_total_tokens"]
    window = CONFIGS[name].get("text_config", CONFIGS[name])["sliding_window"]
    for shard in result["shards"]:
        assert shard["kv_bytes"] == pool * full
        assert shard["window_bytes"] % windowed == 0
        assert result["full_length_requests"] * window <= shard["window_bytes"] // windowed < pool / 2


def test_layers_that_share_keys_and_values_take_no_room_for_them(tmp_path):
    result = plan(families.write("gemma4-shared", tmp_path), "--memory", "1GiB")
    kv_per_token = 2 * 2 * (512 * 2 + 4)  # K and V of two heads with their scales, in one of the two full layers.
    assert result["shards"][0]["kv_bytes"] == result["budgets"]["max_batch_total_tokens"] * kv_per_token


@pytest.mark.parametrize("name", mixed_attention.FAMILIES)
def test_a_sound_checkpoint_passes_the_check_of_its_files(tmp_path, name):
    assert plan(families.write(name, tmp_path), "--memory", "1GiB")["task"] == "generate"
