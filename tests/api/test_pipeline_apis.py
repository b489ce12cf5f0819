"""Encoders through `huggingface_hub`'s client, and through vLLM's routes."""

import httpx
import numpy as np
import pytest
from huggingface_hub import InferenceClient

from reference import encoders, retrieval
from reference.encoders import LONG, PASSAGES, QUERY
from support.encoders import embed
from support.reflection import ReflectionClient

OLDER = {"embedder": "bert-first", "classifier": "roberta-classifier"}
NEWER = {"tagger": "bert-tags", "filler": "distilbert-masks", "reranker": "qwen3-converted"}
TEXT, DOCUMENTS = "the cat", PASSAGES[:2]


@pytest.fixture(scope="module")
def fleet(module_services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {name: encoders.RANDOM[model].write(folder / name) for name, model in OLDER.items()}
    paths |= {name: retrieval.write(model, folder / name) for name, model in NEWER.items()}
    tables = (f'[[models]]\nmodel_id = "{path}"\nserved_model_name = "our/{name}"\n' for name, path in paths.items())
    (folder / "fleet.toml").write_text("".join(tables))
    client = module_services.start(
        "serve", folder / "fleet.toml", "--device", "cpu", "--threads", 1, "--port", 0
    ).ready()
    client.wait_for_replicas(len(paths))
    return client


def hub_client(fleet, name):
    return InferenceClient(f"{fleet.url}/models/our/{name}")


def data(fleet, path, key, **body):
    return [item[key] for item in fleet.post(path, body).json()["data"]]


def test_the_root_is_the_default_models_task(fleet):
    client, vectors = InferenceClient(fleet.url), np.array(embed(fleet, [TEXT, "a", "b"]))
    np.testing.assert_allclose(client.feature_extraction(TEXT), vectors[:1], atol=1e-7)
    cosines = vectors[1:] @ vectors[0]
    np.testing.assert_allclose(client.sentence_similarity(TEXT, ["a", "b"]), cosines, atol=1e-6)
    np.testing.assert_allclose(
        data(fleet, "/v1/score", "score", model="our/embedder", text_1=TEXT, text_2=["a", "b"]), cosines, atol=1e-6
    )


def test_text_classification(fleet):
    labels = fleet.post("/predict", {"inputs": TEXT}).json()
    best = hub_client(fleet, "classifier").text_classification(TEXT, top_k=2)
    assert [(each.label, pytest.approx(each.score)) for each in best] == [
        (it["label"], it["score"]) for it in labels[:2]
    ]
    [item] = fleet.post("/classify", {"input": TEXT}).json()["data"]
    in_order = [each["score"] for each in sorted(labels, key=lambda each: each["label"])]
    assert (item["label"], item["probs"], item["num_classes"]) == (labels[0]["label"], in_order, 3)
    assert data(fleet, "/pooling", "data", model="our/classifier", input=TEXT) == [in_order]


def test_token_classification(fleet):
    text = "🐻 é " * 300 + "the end"
    entities = hub_client(fleet, "tagger").token_classification(
        text[-16:], aggregation_strategy="first", ignore_labels=[]
    )
    assert [entities[0].start, entities[-1].end] == [1, 16]
    body = {"inputs": text, "parameters": {"ignore_labels": []}}
    assert "at most 400" in fleet.post("/models/our/tagger", body).json(422)["error"]
    last = fleet.post("/models/our/tagger", {**body, "truncate": True, "truncation_direction": "left"}).json()[-1]
    assert (last["word"], last["index"], last["start"], last["end"]) == ("##d", 398, len(text) - 1, len(text))


def test_a_model_that_fills_masks_still_embeds(fleet):
    [guess] = hub_client(fleet, "filler").fill_mask("the [MASK]", targets=["a"])
    assert (guess.token_str, guess.sequence) == ("a", "the a")
    [tokens] = fleet.post("/embed_all", {"model": "our/filler", "inputs": TEXT}).json()
    np.testing.assert_allclose(np.mean(tokens, 0), embed(fleet, TEXT, model="our/filler")[0], atol=1e-5)
    assert data(fleet, "/pooling", "data", model="our/filler", input=TEXT, task="token_embed") == [tokens]


def test_a_reranker_with_a_prompt_scores_alike_on_every_route(fleet):
    def in_order(ranks, key="score"):
        return [each[key] for each in sorted(ranks, key=lambda each: each["index"])]

    asked = {"query": QUERY, "instruction": "Find"}
    scores = data(
        fleet, "/score", "score", model="our/reranker", queries=[QUERY] * 2, documents=DOCUMENTS, instruction="Find"
    )
    assert in_order(fleet.post("/rerank", {**asked, "texts": DOCUMENTS}).json()) == scores
    assert (
        in_order(fleet.post("/v1/rerank", {**asked, "documents": DOCUMENTS}).json()["results"], "relevance_score")
        == scores
    )
    with ReflectionClient(fleet.address, "shardfleet.v1.Encoding") as rpc:
        assert in_order(rpc.call("Rerank", **asked, documents=DOCUMENTS)["ranks"]) == pytest.approx(scores)
    # vLLM's clients write the prompt themselves.
    query, document = retrieval.PROMPT[0].format("Find", QUERY, DOCUMENTS[0]).split("<Document>")
    written = {"text_1": query, "text_2": f"<Document>{document}{retrieval.PROMPT[1]}"}
    assert data(fleet, "/score", "score", model="our/reranker", **written) == scores[:1]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/models/our/filler", {"inputs": ["[MASK]", "none"]}, 422, "`inputs[1]` has no [MASK]"),
        ("/models/our/filler", {"inputs": "[MASK]" * 201}, 422, "1005 guesses"),
        ("/models/our/filler", {"inputs": "[MASK]", "parameters": {"top_k": 0}}, 422, "`top_k`"),
        ("/models/our/filler", {"inputs": "[MASK]", "parameters": {"targets": [""]}}, 422, "`targets`"),
        ("/models/our/tagger", {"inputs": "a", "parameters": {"stride": 5}}, 422, "`stride`"),
        ("/models/our/tagger", {"inputs": "a", "parameters": {"aggregation_strategy": "all"}}, 422, "`simple`"),
        ("/models/our/tagger", {"inputs": []}, 422, "empty list"),
        ("/models/absent", {"inputs": "a"}, 404, "our/tagger"),
        ("/pooling", {"model": "our/embedder", "input": "a", "task": "token_classify"}, 400, "cannot label tokens"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, 400, "2 texts for 1 documents"),
        ("/rerank", {"query": LONG, "texts": ["a"], "truncate": True}, 422, "the query and the model's prompt"),
    ],
)
def test_a_bad_request_is_refused_by_name(fleet, path, body, status, words):
    error = fleet.post(path, body).json(status)["error"]
    assert words in (error if isinstance(error, str) else error["message"])


def test_the_root_heeds_the_model_and_refuses_another_tasks_parameters(fleet):
    named = fleet.post("/", {"model": "our/tagger", "inputs": TEXT}).json()
    assert named == fleet.post("/models/our/tagger", {"inputs": TEXT}).json()
    for body, words in [({"model": "nope"}, "nope"), ({"parameters": {"candidate_labels": ["a"]}}, "candidate_labels")]:
        reply = httpx.post(fleet.url, json={"inputs": TEXT, **body})
        assert reply.is_client_error
        assert words in reply.text


def test_an_embedders_score_names_the_text_that_it_refuses(fleet):
    for queries, documents, place in [("a", ["b", "c", ""], "`documents[2]`"), (LONG, ["b"], "`queries`")]:
        body = {"model": "our/embedder", "queries": queries, "documents": documents}
        assert place in httpx.post(f"{fleet.url}/score", json=body).text
