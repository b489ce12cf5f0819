"""A TGI or vLLM command line works as it is, or says which flag cannot."""

import json
import shlex

import pytest

from support.process import run

UNNEEDED = shlex.split(
    "--trust-remote-code --shard-uds-path /tmp/x --master-addr localhost --master-port 29500 --cuda-graphs 1,2 "
    "--disable-custom-kernels --waiting-served-ratio 0.3 --max-waiting-tokens 20 --validation-workers 2 "
    "--enable-prefill-logprobs --prometheus-port 9000 --otlp-service-name x --usage-stats off --env "
    "--enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes "
    "--seed 0 --swap-space 4 --disable-log-stats --pipeline-parallel-size 1"
)


def test_flags_without_meaning_here_each_say_why(services, tiny):
    variables = {"ATTENTION": "paged", "PREFIX_CACHING": "1", "NGROK": "false"}
    process = services.serve(tiny, *UNNEEDED, "--kv-cache-dtype", "auto", env=variables)
    process.ready().complete("hello", 1)
    for name in [word for word in UNNEEDED if word.startswith("--")] + ["ATTENTION", "PREFIX_CACHING"]:
        assert f"{name} is not needed: " in process.log


@pytest.mark.parametrize(
    "setting",
    [
        "--quantize=exl2",
        "--kv-cache-dtype=fp8_e5m2",
        "--rope-scaling=dynamic",
        "--watermark-gamma=0.5",
        "--ngrok",
        "--enable-sleep-mode",
        "--max-top-n-tokens=21",
        "--sharded=false --num-shard=2",
        "--max-input-length=5 --max-input-tokens=5",
        "QUANTIZE=exl2",
        "PREFIX_CACHING=false",
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error_that_names_it(services, tiny, setting):
    name, _, value = setting.partition("=")
    flags, env = (setting.split(), None) if name.startswith("--") else ([], {name: value})
    assert name in services.serve(tiny, *flags, env=env).refusal()


def test_tgi_variables_set_the_limits(services, smol):
    limits = {"MAX_TOTAL_TOKENS": 2000, "MAX_BEST_OF": 1, "MAX_STOP_SEQUENCES": 2, "MAX_CLIENT_BATCH_SIZE": 3}
    env = {"MODEL_ID": smol, "PORT": 0, "HOSTNAME": "pod-7", "SHARDED": "true", "MAX_INPUT_LENGTH": 1500}
    env |= {"DISABLE_GRAMMAR_SUPPORT": "true", **limits}
    process = services.start("serve", env={name: str(value) for name, value in env.items()})
    server = process.ready()
    info = server.get("/info").json()
    assert {name: info[name.lower()] for name in limits} == limits
    assert (info["max_input_tokens"], len(process.shard_pids())) == (1500, 2)
    for parameters in ({"stop": ["a", "b", "c"]}, {"grammar": {"type": "regex", "value": "a"}}):
        assert server.post("/generate", {"inputs": "hi", "parameters": parameters}).status == 422


def test_vllm_flags_are_aliases(smol):
    flags = shlex.split("-tp 3 --max_model_len 900 --max-num-batched-tokens 64 --max-num-seqs 7 --dtype auto")
    plan = json.loads(run("plan", smol, *flags, "--json").stdout)
    budgets = [plan["budgets"][name] for name in ("max_total_tokens", "max_batch_prefill_tokens", "max_batch_size")]
    assert (plan["num_shard"], plan["dtype"], budgets) == (3, "bfloat16", [900, 64, 7])


def test_no_cuda_graphs_in_tgi_s_spelling(smol):
    notes = json.loads(run("plan", smol, "--device", "cpu", "--cuda-graphs", 0, "--json").stdout)["notes"]
    assert "--no-cuda-graphs has no effect on the CPU" in notes


def test_the_cache_flag_chooses_where_models_are_found(smol, tmp_path):
    model, elsewhere = "HuggingFaceTB/SmolLM2-135M-Instruct", {"HF_HOME": str(tmp_path)}
    assert run("plan", model, "--revision", smol.name, env=elsewhere).returncode == 1
    cache = ("--huggingface-hub-cache", smol.parents[2])
    assert run("plan", model, "--revision", smol.name, *cache, env=elsewhere).returncode == 0


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_a_parser_must_have_a_known_name(services, tiny, flag):
    refusal = services.serve(tiny, flag, "nonsense").refusal()
    assert flag in refusal
    assert "gemma4, glm" in refusal
    process = services.serve(tiny, flag, "seed_oss")
    process.ready()
    assert f"{flag} names a format that is not read" in process.log
