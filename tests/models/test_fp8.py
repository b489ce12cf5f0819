"""FP8 weights that are rounded while loading, the FP8 KV cache, and FP8 checkpoints that make no sense."""

import json

import numpy as np
import pytest

import reference
from reference import families
from reference.models import SMOL_135M, edit_json
from reference.random_llama import TINY
from support import in_parallel
from support.accuracy import distance
from support.process import run

FP8_CACHE = ("--kv-cache-dtype", "fp8")


@pytest.mark.parametrize(
    ("flags", "most"), [(("--quantize", "fp8"), 0.15), (FP8_CACHE, 0.15)], ids=["weights", "cache"]
)
def test_the_error_on_a_real_model_is_small(services, smol, flags, most):
    scored = reference.load(SMOL_135M.name)["scored"]
    error = distance(services.serve(smol, *flags).ready().score(scored["ids"]), scored["logprobs"])
    print(f"{' '.join(flags)}: logprobs differ from transformers' by {error:.4f}")
    assert 0.01 < error < most


def test_an_fp8_cache_holds_twice_the_tokens_and_is_another_revision(services, tiny):
    plans = [run("plan", tiny, "--json", "--max-batch-total-tokens", 4096, *flags) for flags in ((), FP8_CACHE)]
    wide, narrow = (json.loads(plan.stdout)["shards"][0]["kv_bytes"] for plan in plans)
    # On the CPU, a key or a value of 16 bits also has a scale of four bytes.
    assert wide == 2 * narrow + 4096 * 2 * TINY.layers * TINY.kv_heads * 4
    replies = [
        services.serve(tiny, *flags).ready().post("/v1/completions", {"prompt": "a"}) for flags in ((), FP8_CACHE)
    ]
    assert len({reply.json()["system_fingerprint"] for reply in replies}) == 2


def test_an_fp8_cache_keeps_replies_independent_of_chunks_and_cache_hits(services, tiny):
    prompt = families.prompt(90)
    whole, chunked = (services.serve(tiny, *FP8_CACHE, "--max-batch-prefill-tokens", rows).ready() for rows in (128, 7))
    first, *others = (client.complete(prompt, 20, logprobs=2) for client in (whole, whole, chunked))
    assert others == [first, first]
    assert whole.score(prompt + first.ids)[-20:] == first.logprobs


def with_kv_scales(folder, module, key, value):
    values = families.tensors("llama-3")
    for layer in range(families.recorded("llama-3")["config"]["num_hidden_layers"]):
        for name, scale in (("k", key), ("v", value)):
            values[f"model.layers.{layer}.self_attn.{module.format(name)}{name}_scale"] = np.float32([scale])
    return families.write("llama-3", folder, values=values)


@pytest.mark.parametrize("module", ["", "{}_proj."])
def test_the_cache_takes_the_checkpoint_s_scales(services, tmp_path, module):
    scored = families.recorded("llama-3")["scored"]

    def error(scales):
        model = with_kv_scales(tmp_path / str(scales), module, *scales)
        return distance(services.serve(model, *FP8_CACHE).ready().score(scored["ids"]), scored["logprobs"])

    # With a scale this small, most values are cut off at the largest code.
    sound, cut_keys, cut_values = in_parallel(error, [(0.03, 0.07), (0.0005, 0.07), (0.03, 0.0005)])
    assert 5 * sound < min(cut_keys, cut_values)


def test_a_scale_of_zero_matters_only_to_an_fp8_cache(services, tmp_path):
    model = with_kv_scales(tmp_path, "", 0, 1)
    assert "k_scale is 0, which is no scale" in services.serve(model, *FP8_CACHE).refusal()
    services.serve(model).ready()


@pytest.mark.parametrize(
    ("spoil", "named"),
    [(lambda scales: scales[:1, :1].repeat(7, 0), "shape"), (None, "missing")],
    ids=["shape", "missing"],
)
def test_scales_that_make_no_sense_are_named(services, tmp_path, spoil, named):
    values, name = families.tensors("fp8-block-inverse"), "model.layers.0.mlp.up_proj.weight_scale"
    old = values.pop(f"{name}_inv")
    values |= {f"{name}_inv": spoil(old)} if spoil else {}
    log = services.serve(families.write("fp8-block-inverse", tmp_path, values=values)).refusal()
    assert name in log
    assert named in log


def test_fp8_weights_without_their_settings_are_named(services, tmp_path):
    edit_json(families.write("fp8-tensor", tmp_path) / "config.json", drop=("quantization_config",))
    assert "is FP8, yet config.json has no quantization_config" in services.serve(tmp_path).refusal()
