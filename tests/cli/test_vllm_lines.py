"""A `vllm serve` line starts when only the command is changed, or one run names all that cannot work."""

import json
import re
import shlex

import pytest

from reference.encoders import RANDOM
from support import digits
from support.process import run

YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'

# The flags that these deployments use, around a small model, with the port left to the system.
CHART = "MODEL --host 127.0.0.1 --port 0"
LINES = {
    "production-stack, minimal": f"{CHART} --no-enable-prefix-caching",
    "production-stack, configured": f"{CHART} --no-enable-chunked-prefill --no-enable-prefix-caching "
    "--max-model-len 4096 --dtype bfloat16 --tensor-parallel-size 2 --max-num-seqs 32 --gpu_memory_utilization 0.8 "
    "--max_loras 4 --disable-log-requests --gpu-memory-utilization 0.9",
    "production-stack, tools": f"{CHART} --enable-auto-tool-choice --tool-call-parser llama3_json "
    "--enable-chunked-prefill --enable-prefix-caching --no-enable-log-requests --chat-template TEMPLATE",
    "the vLLM image": "--model MODEL --port 0 --dtype half --max-model-len 6144 --max-num-batched-tokens 8192 -pp 1",
    "Qwen3": f"MODEL --port 0 --enable-reasoning --reasoning-parser deepseek_r1 --rope-scaling '{YARN}' "
    "--max-model-len 131072",
    "Qwen3, without thinking": f"MODEL --port 0 --hf-overrides '{{\"rope_parameters\": {YARN}}}' --max-model-len 32k "
    "--default-chat-template-kwargs '{\"enable_thinking\": false}' --language-model-only",
    "DeepSeek-R1-Distill": "MODEL --port 0 --tensor-parallel-size 2 --max-model-len 8K --enforce-eager",
    "GLM-4": "--port 0 --model MODEL --served-model-name glm-4 glm --trust_remote_code --tensor-parallel 1 "
    "--tokenizer MODEL --task generate --limit-mm-per-prompt.image 0",
    "Llama 3.3": "MODEL --port 0 -tp 1 --async-scheduling --disable-custom-all-reduce --max-model-len auto -O3 "
    '--compilation-config \'{"cudagraph_mode": "FULL"}\' --runner generate --generation-config vllm --seed -1',
}


def plan(*flags, env=None):
    result = run("plan", "--json", "--device", "cpu", *flags, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def mistakes(*line):
    result = run(*line)
    assert result.returncode == 2, result.stderr
    return result.stderr


def names(client, headers=None):
    return [model["id"] for model in client.get("/v1/models", headers).json()["data"]]


@pytest.mark.parametrize("line", LINES.values(), ids=list(LINES))
def test_a_published_line_starts(services, tiny, tmp_path, line):
    (tmp_path / "tools.jinja").write_text("{{ messages[0].content }}")
    words = [{"MODEL": tiny, "TEMPLATE": tmp_path / "tools.jinja"}.get(word, word) for word in shlex.split(line)]
    client = services.start("serve", *words, env={"SHARDFLEET_DEVICE": "cpu"}).ready()
    assert client.chat("Hi", max_tokens=2, ignore_eos=True).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("length", "tokens"),
    [("32k", 32000), ("4K", 4096), ("8.2k", 8200), ("auto", 40960), ("-1", 40960), ("1_000", 1000)],
)
def test_a_length_has_vllm_s_units(tiny, length, tokens):
    budgets = plan(tiny, "--hf-overrides.max_position_embeddings", 40960, "--max-model-len", length)["budgets"]
    assert budgets["max_total_tokens"] == tokens


def test_auto_is_the_most_that_fits(tiny):
    flags = (tiny, "--hf-overrides", '{"max_position_embeddings": 1000000}', "--memory", "200MiB", "--max-model-len")
    most = plan(*flags, "auto")["budgets"]["max_total_tokens"]
    assert 1000 < most < 1_000_000
    assert run("plan", *flags, most + 16).returncode == 1


def test_lists_take_every_word_up_to_the_next_flag(services, tiny):
    process = services.start("serve", tiny, "--served-model-name", "a", "b", "--api-key", "k1", "k2", "--port", 0)
    client = process.ready()
    assert [names(client, {"Authorization": f"Bearer {key}"}) for key in ("k1", "k2")] == [["a", "b"]] * 2
    assert client.get("/v1/models", {"Authorization": "Bearer k3"}).status == 401


def test_the_model_may_still_follow_a_list_s_flag(services, tiny):
    assert names(services.start("serve", "--port", 0, "--served-model-name", "a", tiny).ready()) == ["a"]


def test_the_prefix_cache_is_off_if_the_last_word_says_so(services, tiny):
    def reused(*flags):
        client = services.serve(tiny, *flags).ready()
        return [client.complete(digits(100, 0), 1).cached_tokens for _ in range(2)][1]

    off, on = "--no-enable-prefix-caching", "--enable-prefix-caching"
    assert reused(on, off) == 0
    assert reused(off, on) > 0


def test_one_run_names_every_mistake_with_what_to_give_instead(tiny):
    line = "--max-model-length 5 --tensor-paralel-size=2 -pp 2 --headless --max-num-seqs many -pq --port --hf-token"
    message = mistakes("serve", tiny, *line.split(), "hunter2", "--api-keys", "hunter2", "--enable-prefix-cache")
    for expected in [
        "--max-model-length .* --max-model-len$",
        "--tensor-paralel-size .* --tensor-parallel-size$",
        "--enable-prefix-cache .* --enable-prefix-caching$",
        "--api-keys .* --api-key$",
        "--pipeline-parallel-size cannot be honoured.* --num-shard",
        "--headless cannot be honoured.* across hosts",
        "--hf-token cannot be honoured.* HF_TOKEN",
        "'many' for '--max-batch-size",
        "-pq is not a flag",
        "a value is required for --port",
        "10 settings",
    ]:
        assert re.search(expected, message, re.M), message
    assert "hunter2" not in message


def test_short_flags_are_vllm_s_and_the_port_is_still_p(services, tiny):
    assert plan(tiny, "-pp", 1, "-tp=3", "-dcp", 1, "-ep", "-cc.mode=3", "-O", 2, "-qint8")["num_shard"] == 3
    process = services.start("serve", tiny, "-p0", "--no-enforce-eager")
    assert not process.ready().address.endswith(":3000")
    assert "--no-enforce-eager is not needed" in process.log


def test_a_task_is_checked_against_the_model(services, tiny, tmp_path):
    RANDOM["bert-first"].write(tmp_path)
    for flags in ("--task embed", "--runner pooling --convert embed", "--task auto"):
        plan(tmp_path, *flags.split())
    assert "task is embed" in run("plan", tmp_path, "--runner", "generate").stderr
    refusal = services.serve(tiny, "--task", "embed", "--runner", "pooling").refusal()
    assert "--task embed and --runner pooling cannot be honoured: this model's task is generate" in refusal


def test_a_yaml_file_gives_flags_and_the_command_line_wins(services, tiny, tmp_path):
    file = tmp_path / "cfg.yaml"
    file.write_text(
        f"model: {tiny}\nhost: 127.0.0.1\nport: 0\nmax-model-len: 512\nmax_num_seqs: 3\ndevice: cpu\n"
        "served-model-name: [1.10, no]\napi-key: 0x10\nenable-prefix-caching: false\nrevision:\n"
        "chat-template: |\n  {{ tone }}\ndefault-chat-template-kwargs:\n  tone: dry\n"
    )
    client, key = services.start("serve", "--config", file).ready(), {"Authorization": "Bearer 0x10"}
    assert names(client, key) == ["1.10", "no"]
    assert client.get("/v1/models/no", key).json()["max_model_len"] == 512
    assert client.post("/tokenize", {"messages": [{"role": "user", "content": "a"}]}, key).json()["count"] == 3

    def budgets(*flags, env=None):
        found = plan(*flags, env=env)["budgets"]
        return found["max_total_tokens"], found["max_batch_size"]

    assert budgets("--max-total-tokens", 100, "--config", file) == (100, 3)
    assert budgets(env={"SHARDFLEET_CONFIG": str(file), "MAX_TOTAL_TOKENS": "99"}) == (512, 3)
    assert "/absent" in run("plan", "/absent", "--config", file).stderr


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"max-model-length: 5\nthreads: [1, 2]\nheadless: true", "max-model-len\n.*not a list\n.*across hosts"),
        (b"port: 1\nport: 2", "not YAML.*port"),
        (b"api-key: hunter2\n\tport: 1", "not YAML.*tab at line"),
        (b"--port 1", "a colon"),
        (b"models:\n  - model: a", "TOML"),
        (b"config: other.yaml", "not another file"),
        ("port: 1".encode("utf-16"), "save it as UTF-8"),
        (None, "cannot be read"),
    ],
)
def test_a_mistake_in_the_yaml_file_is_named(tiny, tmp_path, content, named):
    if content:
        (tmp_path / "cfg.yml").write_bytes(content)
    message = mistakes("serve", tiny, "--config", tmp_path / "cfg.yml")
    assert re.search(f"cfg.yml: .*{named}", message), message
    assert "hunter2" not in message


def test_a_toml_file_may_quote_its_version_but_must_be_utf_8(services, tiny, tmp_path):
    file, text = tmp_path / "models.toml", f'version = "1"\n[[models]]\nmodel_id = "{tiny}"\nserved_model_name = "a"'
    file.write_text(text, "utf-8-sig")
    assert names(services.start("serve", "--config", file, "--port", 0).ready()) == ["a"]
    for encoding in ("utf-16", "utf-16-le"):
        file.write_text(text, encoding)
        assert "save it as UTF-8" in services.start("serve", "--config", file, "--port", 0).refusal()
