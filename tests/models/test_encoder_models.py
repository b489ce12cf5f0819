"""Encoders give what sentence-transformers and transformers give, whatever else is in the batch."""

import dataclasses
import json
import random

import pytest

from reference.encoders import LONG, PAIRS, PUBLISHED, RANDOM, TEXTS
from reference.models import Model, edit_json, replace
from support import in_parallel
from support.encoders import check_recorded, embed, recorded
from support.hub import MODEL_ID, Hub
from support.process import run

EMBEDDER = RANDOM["bert-first"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(services, name):
    client = services.serve(Model(name, *PUBLISHED[name]).folder()).ready()
    check_recorded(client, name)
    assert client.get("/info").json()["max_input_tokens"] == recorded(name).get("max_tokens", 512)


def test_sixteen_bit_weights_keep_the_cosine(services):
    model = Model("minilm", *PUBLISHED["minilm"]).folder()
    check_recorded(services.serve(model, "--dtype", "float16").ready(), "minilm")


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", RANDOM)
def test_each_family_and_head(services, tmp_path, name, shards):
    client = services.serve(RANDOM[name].write(tmp_path), "--num-shard", shards, "--threads", 1).ready()
    check_recorded(client, name)


@pytest.mark.parametrize("flags", [(), ("--dtype", "float16"), ("--quantize", "int8")], ids=str)
@pytest.mark.parametrize("name", ["roberta-mean", "bert-reranker"])
def test_a_result_is_the_same_alone_and_in_any_batch(services, tmp_path, name, flags):
    model, draw = dataclasses.replace(RANDOM[name], length=300).write(tmp_path), random.Random(1)
    texts = [*TEXTS, *(LONG[draw.randrange(80) :][: draw.randrange(1, 500)] for _ in range(30))]
    path, inputs = ("/predict", [[text] for text in texts] + PAIRS) if RANDOM[name].labels else ("/embed", texts)

    def results(client, batch):
        return client.post(path, {"inputs": batch, "truncate": True, "raw_scores": True}).json()

    client = services.serve(model, "--threads", 1, *flags).ready()
    alone = [results(client, [each])[0] for each in inputs]
    assert len({json.dumps(each) for each in alone}) > 30
    other = services.serve(model, "--threads", 2, "--max-batch-prefill-tokens", 333, "--max-batch-size", 5, *flags)
    orders = [draw.sample(range(len(inputs)), size) for size in (len(inputs), 2, 7, 20, 33)]
    for server in (client, other.ready()):
        found = in_parallel(lambda order, server=server: results(server, [inputs[at] for at in order]), orders)
        assert found == [[alone[at] for at in order] for order in orders]


def test_texts_share_steps_up_to_the_token_budget(services, tmp_path):
    client = services.serve(EMBEDDER.write(tmp_path), "--max-batch-prefill-tokens", 100).ready()
    embed(client, ["the " * 8] * 200)
    client.wait_for_idle()
    # 2,000 tokens need 20 steps. The first few leave as soon as one text is there, and the last only close sequences.
    assert 20 <= client.replica()["steps"] < 100


def test_the_limit_can_be_raised_to_the_models_positions(services, tmp_path):
    model = EMBEDDER.write(tmp_path)
    client = services.serve(model, "--max-input-tokens", 70).ready()
    assert client.post("/v1/embeddings", {"input": "the " * 68}).json()["usage"]["total_tokens"] == 70
    assert "--max-input-tokens 70 or less" in services.serve(model, "--max-input-tokens", 71).refusal()
    flags = ("--max-input-tokens", 60, "--max-batch-prefill-tokens", 59)
    assert "in one step" in services.serve(model, *flags).refusal()


def test_plan_knows_each_task(tmp_path):
    for name, task in [("bert-first", "embed"), ("roberta-classifier", "classify"), ("bert-reranker", "rerank")]:
        plan = json.loads(run("plan", RANDOM[name].write(tmp_path / name), "--memory", "1GiB", "--json").stdout)
        stored = sum(values.nbytes for values in RANDOM[name].tensors().values())
        assert plan["task"] == task
        assert plan["shards"][0]["weights_bytes"] == pytest.approx(stored, rel=0.01)
    table = run("plan", tmp_path / "bert-first", "--gpu-count", 2, "--gpu-memory", "8GiB", "--replicas", 3).stdout
    for words in ("float16 weights", "embeds a text as its first token, normalised", "--max-input-tokens 50"):
        assert words in table


def test_the_hub_is_asked_for_sentence_transformers_files_and_a_bare_vocabulary(services, tmp_path):
    with Hub(EMBEDDER.write(tmp_path / "published")) as hub:
        cached = hub.environment(tmp_path / "cache")
        assert "its first token, normalised" in run("plan", MODEL_ID, "--device", "cpu", env=cached).stdout
        assert "model.safetensors" not in hub.downloads()
        check_recorded(services.serve(MODEL_ID, env=cached).ready(), "bert-first")
    assert hub.downloads() == dict.fromkeys(hub.files, 1)
    check_recorded(services.serve(MODEL_ID, env=cached | {"HF_HUB_OFFLINE": "1"}).ready(), "bert-first")


def module(kind, path=""):
    return {"path": path, "type": f"sentence_transformers.models.{kind}"}


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "ForSequenceClassification"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "swish"}, "swish"),
        ("config.json", {"type_vocab_size": 0}, "type_vocab_size"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "one of mean, cls"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", None, "copy its folder"),
        ("modules.json", [module("Transformer"), module("Pooling", "1_Pooling"), module("Dense")], "Dense"),
        ("modules.json", [module("Transformer"), module("Pooling", "../other")], "inside the model's"),
        ("modules.json", "{}", "list of modules"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "absent"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "needs a tokenizer.json"),
        ("vocab.txt", "[PAD]\n[UNK]\n", "lacks the token [CLS]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(services, tmp_path, file, change, words):
    path = EMBEDDER.write(tmp_path) / file
    if isinstance(change, dict):
        edit_json(path, **change)
    elif change is None:
        path.unlink()
    else:
        replace(path, change if isinstance(change, str) else json.dumps(change))
    assert words in services.serve(tmp_path).refusal()
