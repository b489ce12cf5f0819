"""The models that take pictures, and the conversations that they are recorded on."""

from __future__ import annotations

import base64
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import hybrids, load, saved
from .families import SHAPE, Ranges

SMOLVLM_FILES = ("chat_template.json", "preprocessor_config.json", "processor_config.json")
# A hub id, a commit and the files, as `models.Model` takes them.
SMOLVLM = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        *SMOLVLM_FILES,
    ),
)
STEPS, ALTERNATIVES = 6, 5


def scene(width: int, height: int, seed: int = 0) -> NDArray[np.uint8]:
    """A red disc left of a blue square. The ground has a gradient and noise, which any other filter would change."""
    rows, columns = np.mgrid[:height, :width]
    noise = np.random.RandomState(seed).randint(0, 40, (height, width, 3))
    pixels, radius = 170 + noise + (40 * rows // height)[..., None], min(width, height) // 4
    pixels[(columns - width // 4) ** 2 + (rows - height // 3) ** 2 < radius**2] = (220, 20, 30)
    pixels[(abs(columns - 3 * width // 4) < radius) & (abs(rows - 2 * height // 3) < radius)] = (20, 40, 200)
    return np.asarray(pixels).astype(np.uint8)


def png(pixels: NDArray[np.uint8], size: tuple[int, int] | None = None) -> bytes:
    """Without Pillow, which a GPU host may lack. `size` is what its header claims."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *(size or pixels.shape[1::-1]), 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def part(item: Any) -> dict[str, Any]:
    """Of a text, a URL in a tuple, a file or pixels."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    url = item[0] if isinstance(item, tuple) else data_url(item if isinstance(item, bytes) else png(item))
    return {"type": "image_url", "image_url": {"url": url}}


def messages(turns: list[list[Any]]) -> list[dict[str, Any]]:
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[at % 2], "content": [*map(part, turn)]} for at, turn in enumerate(turns)]


# Scaled down, scaled up, and several in a history.
CONVERSATIONS: dict[str, list[list[Any]]] = {
    "text": [["No picture here."]],
    "large": [[scene(211, 97), "What is this?"]],
    "small": [["Look: ", scene(9, 14, 1)]],
    "history": [["Compare", scene(50, 64, 2), scene(80, 21, 3), " these."], ["Shapes."], [scene(33, 33, 4), "And?"]],
}
# A wide picture has few tiles.
REAL_CONVERSATIONS: dict[str, list[list[Any]]] = {
    "text": [["Name a colour."]],
    "wide": [[scene(900, 200), "What colour is the circle?"]],
}


def template(picture: str) -> str:
    """Like those that SmolVLM was first published with, it takes only lists of parts."""
    parts = (
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '"
        + picture
        + "' if p.type == 'image' }}{% endfor %}"
    )
    return "{% for m in messages %}<s>{{ m.role }}: " + parts + "</s>{% endfor %}<s>assistant:"


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict[str, Any]
    # The first has the id 259, and stands for a picture's rows.
    special: list[str]
    picture: str
    processor: dict[str, Any]
    ranges: Ranges

    def files(self) -> dict[str, Any]:
        return {
            "tokenizer.json": saved.tokenizer_with(self.special),
            "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"},
            "chat_template.jinja": template(self.picture),
            "preprocessor_config.json": self.processor,
        }


TOKEN = 259
TOWER: Ranges = {
    "patch_embed.*weight": (-0.15, 0.15, "float16"),
    "mm_input_projection": (-0.2, 0.2, "float16"),
    r"(visual|vision_model|vision_tower)\..*norm\d?\.weight": (0.5, 1.5, "float16"),
}
TEXT = SHAPE | {"hidden_size": 96, "intermediate_size": 100, "head_dim": 64}
# Published towers have heads of 64 or of 72.
SIGLIP = {"intermediate_size": 90, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
GRID = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
IDEFICS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *GRID]
QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = {"image_token_id": 259, "vision_start_token_id": 260, "vision_end_token_id": 261, "video_token_id": 262}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10], "mrope_interleaved": True}


def idefics(model_type: str, side: int, **processor: Any) -> Family:
    tower = {**SIGLIP, "hidden_size": 128, "image_size": side}
    settings = {
        "text_config": {"model_type": "llama", **TEXT},
        "vision_config": tower,
        "scale_factor": 2,
        "image_token_id": TOKEN,
        "pad_token_id": 0,
    }
    sizes = {"size": {"longest_edge": 3 * side}, "max_image_size": {"longest_edge": side}, "resample": 1}
    return Family(model_type, settings, IDEFICS, "<image>", sizes | processor, TOWER)


def qwen(model_type: str, width: int, ranges: Ranges, deepstack: list[int] | None, **text: Any) -> Family:
    tower: dict[str, Any] = {"depth": 3, "hidden_size": width, "intermediate_size": 90, "num_heads": 2, "patch_size": 4}
    tower |= {
        "num_position_embeddings": 25,
        "out_hidden_size": 96,
        **({"deepstack_visual_indexes": deepstack} if deepstack else {}),
    }
    processor = {
        "size": {"shortest_edge": 512, "longest_edge": 4096},
        "patch_size": 4,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }
    settings = {"text_config": TEXT | text, "vision_config": tower, **QWEN_IDS}
    return Family(model_type, settings, QWEN, "<|vision_start|><|image_pad|><|vision_end|>", processor, TOWER | ranges)


FAMILIES = {
    "idefics3": idefics("idefics3", 24),
    # As in SmolVLM2-2.2B, a tile has an edge that makes no whole patch.
    "smolvlm2": idefics("smolvlm", 26, do_image_splitting=False),
    "qwen3-vl": qwen("qwen3_vl", 144, {}, [0, 1], num_hidden_layers=3, rope_parameters=MROPE),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", 128, {}, [1], rope_parameters=MROPE,
                         num_experts=4, num_experts_per_tok=2, moe_intermediate_size=44),
    "qwen3.5": qwen(
        "qwen3_5", 128, hybrids.RANGES, None, head_dim=256, **hybrids.heads(2, 4), full_attention_interval=2,
        rope_parameters=MROPE | {"partial_rotary_factor": 0.25},
    ),
    # A picture's 16 tokens reach beyond the window.
    "gemma3": Family(
        "gemma3",
        {
            "text_config": TEXT | {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"],
                                   "query_pre_attn_scalar": 64},
            "vision_config": {**SIGLIP, "hidden_size": 144, "image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16, "image_token_index": TOKEN, "boi_token_index": 260, "eoi_token_index": 261,
        },
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 32, "width": 32}, "resample": 2},
        TOWER | {r"model\.norm\.": (-2.5, 0.5, "float16"), r"norm\.weight": (-0.5, 0.5, "float16")},
    ),
}  # fmt: skip


def write(name: str, folder: Path) -> Path:
    return saved.write(folder, load("pictures")["random"][name], FAMILIES[name].files(), FAMILIES[name].ranges)


def request(turns: list[list[Any]], **fields: Any) -> dict[str, Any]:
    scores = {"logprobs": True, "top_logprobs": ALTERNATIVES, "return_token_ids": True}
    return {"messages": messages(turns), "max_tokens": STEPS, "temperature": 0, "ignore_eos": True, **scores, **fields}
