"""The encoders under test: published ones, and small ones with seeded random weights that tests build again."""

import base64
import hashlib
import json
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from . import small_tokenizers

LONG = "The harbour opens at six, when the first boats come in with the night's catch. " * 40
TEXTS = [
    "a",
    "What is the capital of France?",
    "I loved this film: it's warm, funny and wise.",
    "A dull, overlong mess. Don't bother!",
    "今天天气很好。我们去公园散步吧",
    "Great job 👍🏽🎉 see you 😀",
    "  Ünïcödé, naïve café;\ttabs\nand lines  ",
    "Привет, мир! مرحبا こんにちは",
    "the marks [SEP] and </s> as text",
    LONG,
]
QUERY = "How many people live in Berlin? 🐻"
PASSAGES = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "柏林是德国的首都。人口约三百六十万",
    "Berlin is well known for its museums 🏛️ and its bears 🐻",
    LONG,
]
# The last two are cut in their first text, and in both.
PAIRS = [*([QUERY, passage] for passage in PASSAGES), [LONG, QUERY], [LONG, LONG[9:]]]

SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
FILES = ("config.json", "model.safetensors", "tokenizer_config.json")
TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json")
# A hub id, a commit and the files, as `models.Model` takes them.
PUBLISHED = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        (*FILES, *TOKENIZER_FILES, *SENTENCE_FILES),
    ),
    "e5": (
        "intfloat/e5-small-v2",
        "ffb93f3bd4047442299a41ebb6fa998a38507c52",
        (*FILES, *TOKENIZER_FILES, *SENTENCE_FILES),
    ),
    "multilingual": (
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
        (*FILES, *TOKENIZER_FILES, *SENTENCE_FILES),
    ),
    "mpnet": (
        "sentence-transformers/all-mpnet-base-v2",
        "e8c3b32edf5434bc2275fc9bab85f82640a19130",
        (*FILES, *TOKENIZER_FILES, *SENTENCE_FILES),
    ),
    "granite": (
        "ibm-granite/granite-embedding-small-english-r2",
        "2ab6fa8ea2d674564defd37171ae19079b864b33",
        (*FILES, *TOKENIZER_FILES, *SENTENCE_FILES),
    ),
    "sst-2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "714eb0fa89d2f80546fda750413ed43d93601a13",
        (*FILES, "vocab.txt"),
    ),
    "ms-marco": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "233902d25c440f23af6f7d6e94d2946bac0bee0a",
        (*FILES, *TOKENIZER_FILES),
    ),
}

CLASSES = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
VOCAB = 301
LETTERS = [*string.ascii_lowercase, *string.digits, *"今天气很好柏林"]


def pack(vector: Any) -> str:
    """Half precision moves a cosine by less than a millionth."""
    return base64.b64encode(np.asarray(vector, dtype="<f2").tobytes()).decode()


def unpack(text: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(text), dtype="<f2").astype(np.float64)


@dataclass(frozen=True)
class RandomEncoder:
    family: str
    hidden: int
    heads: int
    intermediate: int
    # With labels it is a classifier, and with pooling it has sentence-transformers' files.
    labels: int = 0
    pooling: Optional[str] = None  # noqa: UP045 (a GPU host may have Python 3.9)
    normalize: bool = False
    layers: int = 2
    length: int = 70
    # The names of the first BERT checkpoints, saved with the head for pretraining.
    old_names: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    sentence_settings: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)

    @property
    def is_roberta(self) -> bool:
        return self.family.endswith("roberta")

    def config(self) -> dict[str, Any]:
        head = "ForSequenceClassification" if self.labels else "ForMaskedLM" if self.old_names else "Model"
        names = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")
        names = ("dim", "n_heads", "hidden_dim", "n_layers") if self.family == "distilbert" else names
        roberta = {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
        return {
            "architectures": [CLASSES[self.family] + head],
            "model_type": self.family,
            "vocab_size": VOCAB,
            "max_position_embeddings": self.length + 2 * self.is_roberta,
            **dict(zip(names, (self.hidden, self.heads, self.intermediate, self.layers))),  # noqa: B905
            **(roberta if self.is_roberta else {}),
            **({"id2label": {str(i): f"kind {i}" for i in range(self.labels)}} if self.labels else {}),
            **self.settings,
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each module's weight."""
        hidden, square, is_distilled = self.hidden, (self.hidden, self.hidden), self.family == "distilbert"
        sizes = [*[square] * 4, (hidden,), (self.intermediate, hidden), (hidden, self.intermediate), (hidden,)]
        if is_distilled:
            layers, heads = "transformer.layer", ("pre_classifier", "classifier")
            names = [f"attention.{part}_lin" for part in ("q", "k", "v", "out")]
            names += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
        else:
            layers = "encoder.layer"
            heads = ("bert.pooler.dense", "classifier")
            heads = ("classifier.dense", "classifier.out_proj") if self.is_roberta else heads
            names = [f"attention.self.{part}" for part in ("query", "key", "value")]
            names += ["attention.output.dense", "attention.output.LayerNorm"]
            names += ["intermediate.dense", "output.dense", "output.LayerNorm"]
        types = {} if is_distilled else {"embeddings.token_type_embeddings": (1 if self.is_roberta else 2, hidden)}
        body = {
            "embeddings.word_embeddings": (VOCAB, hidden),
            "embeddings.position_embeddings": (self.config()["max_position_embeddings"], hidden),
            **types,
            "embeddings.LayerNorm": (hidden,),
            **{f"{layers}.{i}.{name}": sizes[at] for i in range(self.layers) for at, name in enumerate(names)},
        }
        prefix = self.family.removeprefix("xlm-") + "." if self.labels or self.old_names else ""
        head = {heads[0]: square, heads[1]: (self.labels, hidden)} if self.labels else {}
        return {**{prefix + name: shape for name, shape in body.items()}, **head}

    def tensors(self) -> dict[str, NDArray[Any]]:
        # numpy promises that RandomState's stream never changes, and makes no such promise for Generator.
        random, tensors = np.random.RandomState(self.hidden + self.intermediate), {}
        for name, shape in self.shapes().items():
            weight, bias = ("gamma", "beta") if self.old_names and len(shape) == 1 else ("weight", "bias")
            # At this scale attention is peaked, so a wrong position or head moves the result far.
            low, high = (0.5, 1.5) if len(shape) == 1 else (-2.5 / shape[1] ** 0.5, 2.5 / shape[1] ** 0.5)
            tensors[f"{name}.{weight}"] = random.uniform(low, high, shape).astype("float32")
            if not name.endswith("_embeddings"):
                tensors[f"{name}.{bias}"] = random.uniform(-0.2, 0.2, shape[0]).astype("float32")
        return tensors

    def tokenizer_files(self) -> dict[str, Any]:
        if not self.is_roberta:
            pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *string.punctuation, *LETTERS]
            vocab = "".join(f"{piece}\n" for piece in [*pieces, *(f"##{letter}" for letter in LETTERS)])
            return {"vocab.txt": vocab, "tokenizer_config.json": {"model_max_length": self.length}}
        named = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
        special = list(named.values())
        if self.family == "roberta":
            stages = small_tokenizers.byte_level()
            pieces = special + list(stages["model"]["vocab"])[len(small_tokenizers.SPECIAL) :]
            stages["model"]["vocab"] = {piece: index for index, piece in enumerate(pieces)}
        else:
            pieces = [*special, "▁", "▁the", "▁Berlin", *LETTERS, *string.ascii_uppercase, *string.punctuation]
            marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
            model = {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in pieces]}
            stages = {"version": "1.0", "model": model, "pre_tokenizer": marks, "decoder": marks}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        frame = {"sep": ["</s>", 2], "cls": ["<s>", 0], "trim_offsets": True, "add_prefix_space": False}
        stages["added_tokens"] = [{"id": index, "content": piece, **flags} for index, piece in enumerate(special)]
        stages["post_processor"] = {"type": "RobertaProcessing", **frame}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": self.length, **named}
        return {"tokenizer.json": stages, "tokenizer_config.json": config}

    def sentence_files(self) -> dict[str, Any]:
        if not self.pooling:
            return {}
        modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")][: 2 + self.normalize]
        # The older spelling of a mode is a key of its own.
        mode = {self.pooling: True} if self.pooling.startswith("pooling_mode") else {"pooling_mode": self.pooling}
        return {
            "modules.json": [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (path, kind) in enumerate(modules)
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": self.hidden, **mode},
            "sentence_bert_config.json": self.sentence_settings,
            "config_sentence_transformers.json": {
                "prompts": self.prompts,
                "default_prompt_name": next(iter(self.prompts), None),
            },
        }

    def files(self) -> dict[str, Any]:
        return {"config.json": self.config(), **self.tokenizer_files(), **self.sentence_files()}

    def digest(self) -> str:
        """Tells a test that it has built the very model that a reference was recorded from."""
        weights = b"".join(name.encode() + values.tobytes() for name, values in self.tensors().items())
        return hashlib.sha256(json.dumps(self.files()).encode() + weights).hexdigest()

    def write(self, folder: Path) -> Path:
        for name, content in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        save_file(self.tensors(), folder / "model.safetensors", {"format": "pt"})
        return folder


# Heads are of 32 or 64 columns, so that GPUs run them all. The MLPs' widths are multiples of nothing.
RANDOM = {
    "bert-first": RandomEncoder(
        "bert", 96, 3, 101, pooling="pooling_mode_cls_token", normalize=True, sentence_settings={"max_seq_length": 50}
    ),
    "bert-old-names": RandomEncoder("bert", 128, 2, 77, old_names=True, settings={"hidden_act": "gelu_new"}),
    "bert-reranker": RandomEncoder("bert", 96, 3, 130, labels=1),
    "distilbert-max": RandomEncoder(
        "distilbert", 64, 2, 90, pooling="max", prompts={"passage": "passage: ", "query": "query: "}
    ),
    "distilbert-tags": RandomEncoder(
        "distilbert", 96, 3, 70, labels=37, settings={"problem_type": "multi_label_classification"}
    ),
    "roberta-mean": RandomEncoder("roberta", 128, 2, 203, pooling="pooling_mode_mean_tokens", normalize=True),
    "roberta-classifier": RandomEncoder("roberta", 96, 3, 99, labels=3),
    "xlm-roberta-last": RandomEncoder(
        "xlm-roberta", 96, 3, 111, pooling="lasttoken", sentence_settings={"do_lower_case": True}
    ),
    "xlm-roberta-reranker": RandomEncoder("xlm-roberta", 128, 2, 65, labels=1, layers=3),
}
