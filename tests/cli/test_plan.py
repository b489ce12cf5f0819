"""`shardfleet plan` forecasts memory from config.json alone, and `serve` keeps to the forecast."""

import json
import os
import re

import pytest

from reference import families
from reference.families import FAMILIES, FORMATS
from reference.models import edit_json, linked_copy
from support import digits, in_parallel, procfs
from support.plans import plan, refusal
from support.process import run
from support.reflection import ReflectionClient

GIB = 1 << 30
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5}
LLAMA_2_13B = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
QWEN2_72B = {
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}


def described(folder, shape):
    (folder / "config.json").write_text(json.dumps({**LLAMA, "tie_word_embeddings": False, **shape}))
    return folder


def suggested_flags(message):
    """Each line of advice, as flags to use in place of the ones given."""
    lines = [dict(re.findall(r"(--[a-z-]+) (\w+)", line)) for line in message.partition("would fit")[2].splitlines()]
    return [line for line in lines if line]


def flatten(flags):
    return [word for pair in flags.items() for word in pair]


def test_13b_does_not_fit_one_24_gib_gpu_and_the_advice_does(tmp_path):
    model, given = described(tmp_path, LLAMA_2_13B), {"--gpu-count": 1, "--gpu-memory": "24GiB"}
    message = refusal(model, *flatten(given))
    assert re.search(r"16-bit weights.* do not fit", message)
    assert "24.2" in message  # 13,015,864,320 parameters of two bytes, in GiB.
    suggestions = suggested_flags(message)
    assert any(flags.get("--num-shard") == "2" for flags in suggestions)
    assert {"--quantize": "int8"} in suggestions
    for flags in suggestions:
        plan(model, *flatten(given | flags))


@pytest.mark.parametrize("gpus", [2, 4])
def test_72b_on_80_gib_gpus_matches_a_calculation(tmp_path, gpus):
    layers, hidden, head_dim, two_bytes = 80, 8192, 128, 2
    attention = hidden * head_dim * (64 + 8 + 8 + 64)  # Q, K, V and the output projection.
    mlp = 3 * hidden * 29568
    embeddings = 2 * 152064 * hidden  # In and out.
    matrices = (layers * (attention + mlp) + embeddings) * two_bytes // gpus
    norms = (2 * layers + 1) * hidden * 4  # Whole on each rank, in f32.
    kv_per_token = layers * 2 * (8 // gpus) * head_dim * two_bytes
    assert (matrices * gpus, kv_per_token * gpus) == (145_408_131_072, 327_680)

    result = plan(described(tmp_path, QWEN2_72B), "--gpu-count", gpus, "--gpu-memory", "80GiB", "--num-shard", gpus)
    pool = result["budgets"]["max_batch_total_tokens"]
    assert len(result["shards"]) == gpus
    for shard in result["shards"]:
        assert shard["weights_bytes"] == matrices + norms
        assert shard["kv_bytes"] == pool * kv_per_token
        assert 70 * GIB < shard["weights_bytes"] + shard["workspace_bytes"] + shard["kv_bytes"] <= 80 * GIB


LLAMA_3_70B = {**QWEN2_72B, "intermediate_size": 28672, "vocab_size": 128256, "max_position_embeddings": 131072}


@pytest.mark.parametrize(
    ("flags", "shards", "least"),
    [
        ("--gpu-count 4", 4, 4),
        ("--gpu-count 8", 4, 4),
        ("--gpu-count 4 --max-model-len 32K", 4, 16),  # Three would do, but cannot share 8 KV heads evenly.
        ("--gpu-count 3 --max-model-len 32K", 3, 4),
        ("--gpu-count 4 --max-model-len 8K", 2, 4),
        ("--gpu-count 4 --max-model-len 32K --max-num-seqs 1", 2, 1),
        ("--gpu-count 3", 3, 1),
        ("--gpu-count 4 --num-shard 2", 2, 1),
    ],
)
def test_70b_takes_the_gpus_that_several_long_requests_need(tmp_path, flags, shards, least):
    line = (described(tmp_path, LLAMA_3_70B), "--gpu-memory", "80GiB", *flags.split())
    result = plan(*line)
    fitting = result["budgets"]["max_batch_total_tokens"] // result["budgets"]["max_total_tokens"]
    assert (result["num_shard"], result["full_length_requests"]) == (shards, fitting)
    assert fitting >= least
    assert f"holds {fitting} full-length request" in run("plan", *line).stdout


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("config.json", {"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ("config.json", {"num_hidden_layers": 3}, "model.layers.2"),
        ("config.json", {"intermediate_size": 64}, "implies"),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "broken"),
        ("tokenizer.json", {"model": None}, "tokenizer.json"),
    ],
)
def test_what_cannot_be_served_fails_with_the_reason_that_serve_gives_once(services, tiny, tmp_path, file, edit, named):
    edit_json(linked_copy(tiny, tmp_path) / file, **edit)
    reason = refusal(tmp_path).strip().removeprefix("error: ")
    assert named in reason
    process = services.serve(tmp_path, "--num-shard", 2)
    process.refusal()
    assert process.log.count(json.dumps(reason, ensure_ascii=False)[1:-1]) == 1, process.log
    assert [event["level"] for event in process.events].count("ERROR") == 1, process.log


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
def test_a_sound_checkpoint_of_any_family_or_format_passes_the_check_of_its_files(tmp_path, name):
    assert plan(families.write(name, tmp_path), "--memory", "1GiB")["task"] == "generate"


def test_72b_in_gptq_int4_fits_two_gpus_and_splits_between_groups(tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    model = described(tmp_path, {**QWEN2_72B, "architectures": ["Qwen2ForCausalLM"], "quantization_config": gptq})
    result = plan(model, "--gpu-count", 2, "--gpu-memory", "32GiB")
    assert (result["weights"], result["num_shard"]) == ("GPTQ int4", 2)
    for shard, groups in zip(result["shards"], (115, 116), strict=True):
        assert shard["slice"]["mlp"]["end"] - shard["slice"]["mlp"]["start"] == groups * 128
        packed = 80 * 8192 * (128 * (32 + 4 + 4 + 32) + 3 * groups * 128) // 128 * (64 + 4)
        vectors = (161 * 8192 + 80 * 128 * (32 + 4 + 4)) * 4  # Norms, and the biases of Q, K and V.
        assert shard["weights_bytes"] == packed + vectors + 152064 * 8192 * 2


def test_scarce_memory_lowers_the_defaults_but_never_a_given_budget(smol):
    # This holds the weights, but not 8192 tokens of KV at 23,040 bytes each.
    given = {"--memory": "480MiB"}
    budgets = plan(smol, *flatten(given))["budgets"]
    assert budgets["max_input_tokens"] < budgets["max_total_tokens"] <= budgets["max_batch_total_tokens"] < 8192

    given["--max-total-tokens"] = 8192
    message = refusal(smol, *flatten(given))
    assert all(re.search(rf"{part} +[\d.]+ ?MiB", message) for part in ("weights", "workspace", "KV")), message
    shorter, *quantised = suggested_flags(message)
    assert plan(smol, *flatten(given | shorter))["budgets"]["max_total_tokens"] == int(shorter["--max-total-tokens"])
    assert quantised == [{"--quantize": "int8"}, {"--quantize": "int4"}]


def test_the_table_names_each_budget(smol):
    result = run("plan", smol, "--num-shard", 2)
    assert result.returncode == 0, result.stderr
    for word in ("weights", "workspace", "KV", "max-input-tokens", "max-total-tokens", "max-batch-prefill-tokens"):
        assert word in result.stdout


def test_threads_follow_the_cores_that_may_be_used(smol):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # Children of this thread inherit it.
    try:
        assert plan(smol)["threads"] == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_forecast_is_within_a_tenth_of_memory_with_the_pool_full(services, smol, shards):
    pool, sequences = 4096, 32
    flags = ("--num-shard", shards, "--max-batch-total-tokens", pool)
    forecast = plan(smol, "--device", "cpu", *flags)
    process = services.serve(smol, *flags)
    client = process.ready()
    with ReflectionClient(client.address) as rpc:
        info = rpc.call("Info")
    assert all(info[name] == value for name, value in forecast["budgets"].items() if name != "max_batch_size")

    # Finished blocks stay cached, so more tokens than the pool holds write to every block.
    in_parallel(lambda index: client.complete(digits(pool // sequences + 8, index), 12), range(sequences))
    for pid, shard in zip(process.shard_pids(), forecast["shards"], strict=True):
        expected, measured = (
            shard["weights_bytes"] + shard["workspace_bytes"] + shard["kv_bytes"],
            procfs.memory(pid, "VmRSS"),
        )
        print(f"rank {shard['rank']} of {shards}: forecast {expected >> 20} MiB, measured {measured >> 20} MiB")
        assert expected == pytest.approx(measured, rel=0.1)


def test_each_of_three_shards_holds_a_third_of_the_weights(services, smol, tiny):
    def shards_of(model):
        small = ("--max-batch-total-tokens", 64, "--max-batch-prefill-tokens", 16)
        process = services.serve(model, "--num-shard", 3, *small)
        process.ready().complete("Hello", 4)
        return process.shard_pids()

    weights = (smol / "model.safetensors").stat().st_size
    # What each would hold beyond this, on a processor that keeps all 16 bits.
    saved = (weights - plan(smol, "--device", "cpu")["shards"][0]["weights_bytes"]) / 3
    pairs = list(zip(shards_of(smol), shards_of(tiny), strict=True))
    procfs.wait_for_freed_memory()
    for pid, bare in pairs:
        held = (procfs.memory(pid, size) - procfs.memory(bare, size) for size in ("VmRSS", "VmHWM"))
        share, peak = ((each + saved) / weights for each in held)
        print(f"a shard holds {share:.3f} of the weights, and {peak:.3f} at its peak")
        assert 0.3 < share < 0.4
        assert peak < 0.6


def test_a_memory_fraction_that_is_too_small_is_named(smol):
    result = run("plan", smol, "--gpu-memory", "8GiB", "--cuda-memory-fraction", 0.1)
    assert result.returncode == 1
    assert "--cuda-memory-fraction 1 " in result.stderr
