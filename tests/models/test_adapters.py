"""LoRA adapters on the CPU against PEFT, and what is refused."""

import json

import numpy as np
import pytest

from gpu_check import lora
from reference import adapters, families
from support.adapters import check_recorded, replies
from support.process import run

# As for the base models: the KV cache has 16 bits, and the inputs of 4-bit weights have 8.
LIMITS = {"gptq": (0.05, 0.2)}
# Those 8 bits put one of its tokens 0.25 out, which could hide a mistake. The stand-in checks it with 16.
ON_THE_CPU = [name for name in adapters.CASES if name != "awq"]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_each_adapter_agrees_with_peft(services, tmp_path, name, shards):
    base, adapter = adapters.write(name, tmp_path)
    flags = ("--lora-modules", f"{name}={adapter}", "--num-shard", shards, "--max-batch-prefill-tokens", 29)
    check_recorded(services.serve(base, *flags).ready(), name, *LIMITS.get(name, (0.003, 0.02)))


@pytest.mark.parametrize("kernels", ["avx2", "portable"])
def test_so_do_the_other_kernels(services, tmp_path, kernels):
    base, adapter = adapters.write("unaligned", tmp_path)
    process = services.serve(base, "--lora-modules", f"unaligned={adapter}", env={"SHARDFLEET_CPU_KERNELS": kernels})
    check_recorded(process.ready(), "unaligned", 0.003, 0.02)
    assert kernels in process.log


@pytest.mark.parametrize("flags", [(), ("--quantize", "int4", "--speculate", 3)], ids=str)
def test_no_neighbour_swap_or_shard_count_changes_a_bit(services, tmp_path, flags):
    model = families.write("llama-3", tmp_path)
    modules = lora.named(model, tmp_path, 4, rank=5)
    names, flags = ["", *modules], (*flags, "--sum-parts", 2)
    roomy = services.serve(model, *flags, "--lora-modules", *modules.values())
    tight = services.serve(model, *flags, "--lora-modules", *modules.values(), "--max-loras", 2, "--num-shard", 2)
    plain = services.serve(model, *flags)
    alone = replies(roomy.ready(), names, at_once=1)
    assert len({str(each.logprobs) for each in alone}) == len(alone)
    assert [each.cached_tokens for each in alone] == [0] * len(alone), "adapters share no prefix"
    together = replies(roomy.ready(), names, at_once=16)
    assert together == alone == replies(tight.ready(), names, at_once=16)
    assert together[1].cached_tokens == 32
    assert replies(plain.ready(), [""], at_once=1)[0] == alone[0]


LAYER = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = (f"{LAYER}.lora_{which}.weight" for which in "AB")


def pair(module, outputs=192, inputs=192):
    shapes = {"A": (6, inputs), "B": (outputs, 6)}
    return {f"{module}.lora_{which}.weight": np.ones(shape, np.float32) for which, shape in shapes.items()}


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        ({"use_dora": True}, {}, "use_dora is true"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "bias is"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens"),
        ({"an_option_of_next_year": 1}, {}, "an_option_of_next_year"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 8}, {}, "the rank 8, but the tensors have the rank 6"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {B: None}, "is not one of a lora_A and a lora_B"),
        ({}, {A: np.full((6, 192), np.nan, np.float32)}, "not a finite number"),
        ({}, pair(LAYER, inputs=100), "for another base model"),
        ({}, pair("base_model.model.lm_head", outputs=331), "lm_head.lora_A.weight adapts no matrix"),
        ({}, pair(LAYER.replace("layers.0", "layers.2")), "layers.2.self_attn.q_proj.lora_A.weight adapts no matrix"),
        ({}, pair(LAYER.replace(".model.layers", ".decoder.layers")), "adapts no matrix"),
        ({}, {f"{LAYER}.lora_magnitude_vector": np.ones(192, np.float32)}, "lora_magnitude_vector is not a lora_A"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_would_be_ignored_is_refused_by_name(tmp_path, config, tensors, named):
    base, folder = adapters.write("queries-and-values", tmp_path)
    record = adapters.recorded("queries-and-values")
    values = {name: each for name, each in (adapters.tensors(record["shapes"]) | tensors).items() if each is not None}
    refused = run("plan", base, "--lora-modules", f"a={adapters.save(folder, record['config'] | config, values)}")
    assert refused.returncode != 0
    assert named in refused.stderr


def test_the_plan_counts_the_slots_and_takes_the_rank_of_the_adapters_named(tmp_path):
    base, folder = adapters.write("one-layer", tmp_path)
    module = f"--lora-modules=a={folder}"
    assert "--max-loras 1 of --max-lora-rank 33" in run("plan", base, module).stdout
    assert "start with --max-lora-rank 33" in run("plan", base, module, "--max-lora-rank", 32).stderr
    without, eight = (json.loads(run("plan", base, "--json", *flags).stdout) for flags in [(), ("--enable-lora",)])
    # For each of two layers, the inputs of seven matrices and their outputs, padded to 32 and to 16.
    values = 2 * (6 * 192 + 224) + 2 * (192 + 2 * 64 + 192 + 2 * 208 + 192)
    assert eight["shards"][0]["weights_bytes"] - without["shards"][0]["weights_bytes"] == 8 * 16 * values * 2
