"""Tokenizers for the random checkpoints, as tokenizer.json documents."""

import json
import string
from pathlib import Path
from typing import Any

SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"


def document(pieces: list[str], byte_fallback: bool, **stages: Any) -> dict[str, Any]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocab = {piece: index for index, piece in enumerate(SPECIAL + pieces)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[piece], "content": piece, **flags} for piece in SPECIAL],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": byte_fallback},
        **stages,
    }


def byte_level() -> dict[str, Any]:
    """A token for each byte, in GPT-2's alphabet."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    pieces = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return document(pieces, byte_fallback=False, pre_tokenizer=stage, decoder=stage)


def metaspace() -> dict[str, Any]:
    """Like SentencePiece models, it marks spaces with ▁ and drops the first one when it decodes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁Paris", *string.ascii_letters]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return document(
        pieces,
        byte_fallback=True,
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def write(folder: Path, tokenizer: dict[str, Any]) -> None:
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
