"""Calls to encoders, each with the reply that transformers' pipelines or sentence-transformers lead us to expect."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from . import saved
from .encoders import PASSAGES, QUERY, TEXTS
from .models import Model
from .record_pictures import skeleton
from .retrieval import PROMPT, PUBLISHED, RANDOM, Case

NAMES = [
    "Zoë Wojciechowski flew 🛫 from São Paulo to New York City, for Médecins Sans Frontières.",
    "In 柏林 we met Anna.",
]
SHORT = "the cat ☃ sat in 柏林, Berlin"
MASKED = ["Paris is the {0} of France.", "The {0} barked, and the {0} ran."]
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def call(path: str, body: dict[str, Any], reply: Any) -> dict[str, Any]:
    return {"path": path, "body": body, "reply": plain(reply)}


def piped(pipe: Any, inputs: Any, **parameters: Any) -> dict[str, Any]:
    return call("/", {"inputs": inputs, "parameters": parameters}, pipe(inputs, **parameters))


def tags(folder: Path, is_real: bool) -> list[Any]:
    pipe = transformers.pipeline("token-classification", str(folder), dtype=torch.float32, device="cpu")
    logits = pipe.model(**pipe.tokenizer("the end", return_tensors="pt")).logits[0]
    return [
        piped(pipe, NAMES[1] if is_real else SHORT[:9], ignore_labels=[]),
        *(
            piped(pipe, NAMES if is_real else SHORT, aggregation_strategy=it)
            for it in ("simple", "first", "average", "max")
        ),
        call("/pooling", {"input": "the end"}, {"data": [{"data": logits.softmax(-1)}]}),
    ]


def masks(folder: Path, is_real: bool) -> list[Any]:
    pipe = transformers.pipeline("fill-mask", str(folder), dtype=torch.float32, device="cpu")
    one, two = (text.format(pipe.tokenizer.mask_token) for text in MASKED)
    # A random model would guess ids that its tokenizer lacks.
    some = {} if is_real else {"targets": list("abcdefg")}
    states = pipe.model.base_model(**pipe.tokenizer("a", return_tensors="pt")).last_hidden_state
    return [
        piped(pipe, one, **some),
        piped(pipe, [two, one], top_k=2, **some),
        piped(pipe, one, targets=["city", "heart", "zzzxq"]),
        call("/embed_all", {"inputs": "a", "dimensions": 16}, states[..., :16]),
    ]


def vectors(folder: Path) -> list[Any]:
    model, texts = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32}), TEXTS[:5]
    calls = [call("/embed", {"inputs": texts}, model.encode(texts))]
    model.max_seq_length = 150
    return [*calls, call("/embed", {"inputs": TEXTS[-1], "truncate_prompt_tokens": 150}, model.encode(TEXTS[-1:]))]


def scores(folder: Path, case: Case) -> list[Any]:
    model = getattr(transformers, case.architecture).from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(document: str, instruction: str, most: int) -> Any:
        if case.model_type != "qwen3":
            return model(**tokenizer(QUERY, document, truncation=True, max_length=most, return_tensors="pt")).logits[
                0, 0
            ]
        text, end = (tokenizer.encode(each) for each in (PROMPT[0].format(instruction, QUERY, document), PROMPT[1]))
        logits = model(torch.tensor([text[: most - len(end)] + end])).logits[0]
        no, yes = tokenizer.convert_tokens_to_ids(["n", "y"])
        return logits[-1, yes] - logits[-1, no] if case.flags else logits[0]

    def one(**fields: Any) -> Any:
        body = {"queries": QUERY, "documents": PASSAGES, "truncate_prompt_tokens": 380, **fields}
        found = [score(document, fields.get("instruction", INSTRUCTION), 380).sigmoid() for document in PASSAGES]
        return call("/score", body, {"data": [{"score": each} for each in found]})

    return [one(), one(instruction="Find bears")]


def random_case(case: Case, folder: Path) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(case.settings))
    record = skeleton(getattr(transformers, case.architecture)(config).half(), folder / "shape")
    model = saved.write(folder / "model", record, case.files(), {})
    if case.pooling:
        return {"calls": vectors(model), **record}
    read = {"Classification": tags, "MaskedLM": masks}.get(case.architecture.partition("For")[2].removeprefix("Token"))
    return {"calls": read(model, False) if read else scores(model, case), **record}


def each_retriever(scratch: Path) -> dict[str, Any]:
    ner, bert = (Model(name, *PUBLISHED[name]).folder() for name in ("ner", "bert"))
    random = {name: random_case(case, scratch / name) for name, case in RANDOM.items()}
    return {**random, "ner": {"calls": tags(ner, True)}, "bert": {"calls": masks(bert, True)}}
