"""Checkpoints that GPTQ's, AWQ's and compressed-tensors' own libraries packed, and quantising while loading."""

import json
import shlex

import numpy as np
import pytest

import reference
from reference import families
from reference.families import FORMATS
from reference.models import SMOL_135M, edit_json
from support import digits, in_parallel, procfs
from support.accuracy import check_recorded, check_scores, distance
from support.process import run

# The CPU rounds the inputs of 4-bit weights to 8 bits. CUDA does not, and its tests of these files are tighter.
MEAN, WORST = 0.05, 0.2
TOLERANCES = {4: (MEAN, WORST), 8: (0.003, 0.02)}


def mean_error(client, scored):
    return distance(client.score(scored["ids"]), scored["logprobs"])


def with_settings(name, **changes):
    config = families.recorded(name)["config"]
    return config | {"quantization_config": config["quantization_config"] | changes}


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_agrees_with_its_dequantised_reference(services, tmp_path, name, shards):
    client = services.serve(families.write(name, tmp_path), "--num-shard", shards).ready()
    check_recorded(client, name, families.recorded(name), *TOLERANCES[FORMATS[name].bits])


def in_order(values):
    return np.sort(values)


def rolled(values):
    return np.roll(values, 1, axis=0)


@pytest.mark.parametrize(
    ("name", "settings", "tensor", "spoil"),
    [
        ("gptq-4", {"checkpoint_format": "gptq_v2"}, "", None),
        ("gptq-8-act-order", {"checkpoint_format": "gptq_v2"}, "", None),
        ("gptq-4-act-order", {}, "down_proj.g_idx", in_order),
        ("awq", {}, "o_proj.scales", rolled),
        ("w4a16-asymmetric", {}, "down_proj.weight_zero_point", rolled),
        ("fp8-channel", {}, "qkv_proj.weight_scale", rolled),
        ("fp8-block-inverse", {}, "down_proj.weight_scale_inv", rolled),
    ],
)
def test_the_tolerance_would_notice_a_wrong_zero_point_order_or_scale(
    services, tmp_path, name, settings, tensor, spoil
):
    values = {
        key: spoil(each) if spoil and key.endswith(tensor) else each for key, each in families.tensors(name).items()
    }
    client = services.serve(families.write(name, tmp_path, with_settings(name, **settings), values)).ready()
    error = mean_error(client, families.recorded(name)["scored"])
    print(f"{name}: the fault moves logprobs by {error:.4f}")
    assert error > 5 * TOLERANCES[FORMATS[name].bits][0]


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-4", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_keep_their_settings_in_a_file_of_their_own(services, tmp_path, name, file, settings):
    values = {key: each for key, each in families.tensors(name).items() if not key.endswith("g_idx")}
    edit_json(families.write(name, tmp_path, values=values) / "config.json", drop=("quantization_config",))
    assert "no quantization_config" in services.serve(tmp_path).refusal()
    (tmp_path / file).write_text(json.dumps(settings))
    check_recorded(services.serve(tmp_path).ready(), name, families.recorded(name), MEAN, WORST)


@pytest.mark.parametrize(
    ("tensor", "spoil", "named"),
    [
        ("self_attn.k_proj.g_idx", in_order, ["q_proj", "k_proj", "g_idx"]),
        ("mlp.down_proj.g_idx", lambda values: values + 1000, ["down_proj.g_idx", "names the group"]),
        ("mlp.up_proj.qzeros", lambda values: values[:1], ["up_proj.qzeros", "shape"]),
        ("mlp.up_proj.qweight", lambda values: values.astype(np.float32), ["up_proj.qweight", "F32", "I32"]),
        ("mlp.up_proj.g_idx", None, ["up_proj.g_idx", "missing"]),
    ],
)
def test_packed_tensors_that_make_no_sense_are_named(services, tmp_path, tensor, spoil, named):
    values = families.tensors("gptq-4-act-order")
    old = values.pop(f"model.layers.0.{tensor}")
    values |= {f"model.layers.0.{tensor}": spoil(old)} if spoil else {}
    log = services.serve(families.write("gptq-4-act-order", tmp_path, values=values)).refusal()
    assert all(word in log for word in named), log


def test_the_flag_must_suit_the_checkpoint(tmp_path, tiny):
    gptq, fp8 = (families.write(name, tmp_path / name) for name in ("gptq-4", "fp8-block-inverse"))
    mxfp4, nvfp4 = (families.write(name, tmp_path / name) for name in ("gpt-oss-mxfp4", "nvfp4"))
    for model, flag, status, message in [
        (gptq, "gptq", 0, "--quantize gptq is not needed"),
        (gptq, "gptq_marlin", 0, "is not needed"),
        (gptq, "awq", 1, "already quantised with GPTQ"),
        (gptq, "int8", 1, "drop --quantize"),
        (gptq, "fp8", 1, "drop --quantize"),
        (fp8, "fp8", 0, "--quantize fp8 is not needed"),
        (fp8, "int4", 1, "already quantised to FP8 in blocks of 128x128"),
        (mxfp4, "mxfp4", 0, "--quantize mxfp4 is not needed"),
        (mxfp4, "modelopt", 1, "already quantised to MXFP4"),
        (nvfp4, "modelopt_fp4", 0, "is not needed"),
        (nvfp4, "compressed-tensors", 0, "is not needed"),
        (tiny, "mxfp4", 1, "needs a checkpoint in that format"),
        (tiny, "awq", 1, "--quantize fp8, int8 or int4"),
        (tiny, "exl2", 2, "takes fp8, int8 or int4"),
    ]:
        result = run("plan", model, "--quantization", flag)
        assert (result.returncode, message in result.stderr) == (status, True), result.stderr


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("bitsandbytes", "int8"), ("eetq", "int8"), ("bitsandbytes-nf4", "int4"), ("bitsandbytes-fp4", "int4")],
)
def test_tgi_s_methods_map_to_ours_and_say_so(tiny, theirs, ours):
    result = run("plan", tiny, "--json", env={"QUANTIZE": theirs})
    assert json.loads(result.stdout)["quantize"] == ours
    assert f"--quantize {theirs} is served as --quantize {ours}" in result.stderr


@pytest.mark.parametrize("name", ["llama-3", "qwen2-head-20", "glm4", "phi-3", "gpt2"])
def test_every_layout_quantises_alike_on_any_shard_count(services, tmp_path, name):
    model, scored = families.write(name, tmp_path), families.recorded(name)["scored"]
    one, three = (services.serve(model, "--quantize", "int8", "--num-shard", count).ready() for count in (1, 3))
    for client in (one, three):
        check_scores(name, client.score(scored["ids"]), scored["logprobs"], 2 * MEAN, 2 * WORST)
    # Rounding to 4 bits moves logprobs by far more than this, so both must have rounded to the same weights.
    one, three = (services.serve(model, "--quantize", "int4", "--num-shard", count).ready() for count in (1, 3))
    assert mean_error(one, scored) > 3 * MEAN
    check_scores(name, three.score(scored["ids"]), one.score(scored["ids"]), MEAN, WORST)


@pytest.mark.parametrize(("mode", "peer", "factor"), [("int8", "Q8_0", 1.2), ("int4", "Q4_0", 1.0)])
def test_the_error_is_about_llama_cpp_s_or_less(services, smol, mode, peer, factor):
    theirs = reference.load("llama-cpp")
    assert theirs["commit"] == SMOL_135M.commit
    ours = mean_error(services.serve(smol, "--quantize", mode).ready(), reference.load(SMOL_135M.name)["scored"])
    print(f"{mode}: {ours:.4f}, and {peer}: {theirs['errors'][peer]:.4f}")
    assert ours <= factor * theirs["errors"][peer]


def test_resident_weights_shrink_as_planned(services, smol, tiny):
    small = ("--max-batch-total-tokens", 64, "--max-batch-prefill-tokens", 16)

    def shard_of(model, mode):
        process = services.serve(model, "--quantize", mode, *small)
        process.ready().complete("Hello", 4)
        return process.shard_pids()[0]

    pids = {mode: (shard_of(smol, mode), shard_of(tiny, mode)) for mode in ("none", "int8", "int4")}
    procfs.wait_for_freed_memory()
    held = {mode: procfs.memory(pid, "VmRSS") - procfs.memory(bare, "VmRSS") for mode, (pid, bare) in pids.items()}
    plans = {mode: json.loads(run("plan", smol, "--quantize", mode, "--json").stdout) for mode in held}
    planned = {mode: plan["shards"][0]["weights_bytes"] for mode, plan in plans.items()}
    stored = (smol / "model.safetensors").stat().st_size
    bits = 12 if plans["none"]["hardware"]["compact_weights"] else 16
    assert planned["none"] == pytest.approx(stored * bits / 16, rel=0.01)
    # With the workspace, as the others are.
    in_16_bits = held["none"] + stored - planned["none"]
    for mode, most in (("int8", 0.56), ("int4", 0.4)):
        print(f"{mode} holds {held[mode] / in_16_bits:.3f} of what 16 bits do")
        assert held[mode] < most * in_16_bits
        # A difference leaves out the workspace, which is the same in every mode.
        assert held["none"] - held[mode] == pytest.approx(planned["none"] - planned[mode], rel=0.05)


def test_a_tgi_command_line_is_honoured_in_full(services, tiny):
    flags = shlex.split(
        "--quantize bitsandbytes --max-input-length 1500 --max-total-tokens 2000 --max-batch-prefill-tokens 4500 "
        "--max-batch-total-tokens 6000 --max-best-of 1 --max-concurrent-requests 128"
    )
    process = services.start("serve", "--model-id", tiny, *flags, env={"PORT": "0"})
    client = process.ready()
    limits = {"max_input_tokens": 1500, "max_total_tokens": 2000, "max_best_of": 1, "max_concurrent_requests": 128}
    limits |= {"max_batch_prefill_tokens": 4500, "max_batch_total_tokens": 6000}
    assert limits.items() <= client.get("/info").json().items()

    def status(length, **parameters):
        return client.post("/generate", {"inputs": digits(length, 0), "parameters": parameters}).status

    assert [status(1500, max_new_tokens=1), status(1501, max_new_tokens=1)] == [200, 422]
    assert [status(1500, max_new_tokens=501), status(5, best_of=2, do_sample=True)] == [422, 422]
    ids = families.prompt(50)
    int8, dense = in_parallel(lambda mode: services.serve(tiny, "-q", mode).ready().score(ids), ("int8", "none"))
    assert client.score(ids) == int8 != dense
