"""What sentence-transformers and transformers give for each encoder, in fp32."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from .encoders import PAIRS, PUBLISHED, RANDOM, TEXTS, pack
from .models import Model


def embeddings(folder: Path) -> dict[str, Any]:
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    record = {"max_tokens": model.max_seq_length, "embeddings": [pack(row) for row in model.encode(TEXTS)]}
    if model.default_prompt_name:
        return {**record, "as_queries": [pack(row) for row in model.encode(TEXTS, prompt_name="query")]}
    return {**record, "tokens": model.preprocess(TEXTS)["attention_mask"].sum(1).tolist()}


def logits(folder: Path) -> dict[str, Any]:
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def of(*texts: str) -> list[float]:
        inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
        return [round(float(logit), 5) for logit in model.eval()(**inputs).logits[0]]

    return {
        "labels": [model.config.id2label[index] for index in range(model.config.num_labels)],
        "texts": [of(text) for text in TEXTS],
        "pairs": [of(*pair) for pair in PAIRS],
    }


def record(folder: Path) -> dict[str, Any]:
    classifies = AutoConfig.from_pretrained(folder).architectures[0].endswith("ForSequenceClassification")
    return logits(folder) if classifies else embeddings(folder)


def each_encoder(scratch: Path) -> dict[str, Any]:
    return {
        "sentence-transformers": version("sentence-transformers"),
        "published": {name: record(Model(name, *source).folder()) for name, source in PUBLISHED.items()},
        "random": {
            name: {"digest": model.digest(), **record(model.write(scratch / name))} for name, model in RANDOM.items()
        },
    }
