"""Encoders that are recorded call by call: heads for single tokens, and the families that `encoders` cannot write."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import load, saved
from .encoders import FILES, RandomEncoder
from .families import SHAPE

# A hub id, a commit and the files, as `models.Model` takes them.
PUBLISHED = {
    "ner": ("dslim/bert-base-NER", "d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc", (*FILES, "vocab.txt")),
    "bert": ("google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594", (*FILES, "tokenizer.json")),
}
LABELS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))}
TURNS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
# The prompt that Qwen3-Reranker was trained on.
PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
BERT = {
    "vocab_size": 301,
    "hidden_size": 128,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 402,
}
DISTILLED = {
    "vocab_size": 301,
    "dim": 64,
    "hidden_dim": 90,
    "n_layers": 2,
    "n_heads": 2,
    "max_position_embeddings": 400,
}
# The texts are several windows long.
MODERN = BERT | {
    "num_hidden_layers": 4,
    "local_attention": 12,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "cls_token_id": 0,
    "sep_token_id": 2,
}
QWEN = SHAPE | {"hidden_size": 96, "head_dim": 64, "tie_word_embeddings": True}


def tokenizer_files(kind: str) -> dict[str, Any]:
    if kind in ("bert", "distilbert"):
        return RandomEncoder("bert", 0, 0, 0, length=400).tokenizer_files()
    if kind == "qwen3":
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": TURNS[1], "pad_token": TURNS[2]}
        return {"tokenizer.json": saved.tokenizer_with(TURNS), "tokenizer_config.json": config}
    files = RandomEncoder("roberta", 0, 0, 0, length=400).tokenizer_files()
    stages, index = files["tokenizer.json"], len(files["tokenizer.json"]["model"]["vocab"])
    stages["model"]["vocab"]["<mask>"] = index
    stages["added_tokens"].append({**stages["added_tokens"][0], "id": index, "content": "<mask>"})
    files["tokenizer_config.json"]["mask_token"] = "<mask>"
    return files


@dataclass(frozen=True)
class Case:
    architecture: str
    model_type: str
    settings: dict[str, Any]
    pooling: str = ""
    flags: tuple[str, ...] = field(default=())

    def files(self) -> dict[str, Any]:
        files = tokenizer_files(self.model_type)
        if self.pooling and self.model_type == "qwen3":
            # The embedder's tokenizer ends each text with a token that is not its `eos_token`.
            text, end = (
                {kind: {"id": name, "type_id": 0}} for kind, name in [("Sequence", "A"), ("SpecialToken", TURNS[2])]
            )
            special = {TURNS[2]: {"id": TURNS[2], "ids": [261], "tokens": [TURNS[2]]}}
            frame = {"single": [text, end], "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, end]}
            files["tokenizer.json"]["post_processor"] = {
                "type": "TemplateProcessing",
                **frame,
                "special_tokens": special,
            }
        modules = RandomEncoder("", self.settings.get("hidden_size", 0), 0, 0, pooling=self.pooling, normalize=True)
        return files | modules.sentence_files()


# vLLM's way to say that a chat model's config is a reranker's. The two tokens stand for no and yes.
AS_RERANKER = (
    '{"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"], '
    '"is_original_qwen3_reranker": true}'
)
RANDOM = {
    "mpnet": Case("MPNetModel", "mpnet", BERT, "mean"),
    "modernbert": Case("ModernBertModel", "modernbert", MODERN, "cls"),
    "modernbert-reranker": Case(
        "ModernBertForSequenceClassification", "modernbert", MODERN | {"num_labels": 1, "classifier_pooling": "mean"}
    ),
    "modernbert-tags": Case("ModernBertForTokenClassification", "modernbert", MODERN | LABELS),
    "modernbert-masks": Case("ModernBertForMaskedLM", "modernbert", MODERN),
    "bert-tags": Case("BertForTokenClassification", "bert", BERT | LABELS),
    "roberta-masks": Case("RobertaForMaskedLM", "roberta", BERT | {"type_vocab_size": 1}),
    "distilbert-masks": Case("DistilBertForMaskedLM", "distilbert", DISTILLED),
    "qwen3-embedder": Case("Qwen3Model", "qwen3", QWEN, "lasttoken"),
    "qwen3-reranker": Case("Qwen3ForCausalLM", "qwen3", QWEN, flags=("--hf-overrides", AS_RERANKER)),
    "qwen3-converted": Case("Qwen3ForSequenceClassification", "qwen3", QWEN | {"num_labels": 1}),
}


def write(name: str, folder: Path) -> Path:
    return saved.write(folder, load("retrieval")[name], RANDOM[name].files(), {})
