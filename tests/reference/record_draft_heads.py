"""What transformers' MtpModel guesses after each token of a greedy reply."""

from pathlib import Path
from typing import Any

import torch
from transformers.modeling_layers import MtpModel

from . import draft_heads, experts, families
from .draft_heads import CONTINUATION, DEPTH, HEADS, PROMPT_TOKENS
from .record_layouts import load


def guesses(model: Any, head: Any, ids: list[int]) -> list[list[float]]:
    """Each guess with its lead over the next likeliest token. The head's own hidden state feeds its next guess."""
    hidden, found = model.get_decoder()(torch.tensor([ids[:-1]])).last_hidden_state, []
    for _ in range(DEPTH):
        positions = torch.arange(1, len(ids))[None]
        last = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([ids[1:]]))[:, -1:]
        logits, tokens = model.lm_head(last)[0, 0].topk(2)
        found.append([int(tokens[0]), round(float(logits[0] - logits[1]), 3)])
        hidden, ids = torch.cat([hidden, last], dim=1), [*ids, int(tokens[0])]
    return found


def with_fused_head(values: families.Tensors) -> families.Tensors:
    head = {tensor.replace("mtp.", "model.", 1): each for tensor, each in values.items() if tensor.startswith("mtp.")}
    fused = {tensor.replace("model.", "mtp.", 1): each for tensor, each in experts.fused(head, r"\d+").items()}
    return {tensor: each for tensor, each in values.items() if not tensor.startswith("mtp.")} | fused


def record(name: str, folder: Path) -> dict[str, Any]:
    values = draft_heads.tensors(name)
    # transformers joins a Qwen3.5 head's experts only if they are stored so.
    model = load(
        draft_heads.family(name).config(), with_fused_head(values) if name == "qwen3.5-moe" else values, folder
    )
    text = model.config.get_text_config()
    text.num_mtp_layers = 1
    if hasattr(text, "linear_num_key_heads"):
        text.mtp_layer_types = ["full_attention"]
    else:
        # transformers looks for the head only where the published models have it.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{text.num_hidden_layers}.*"]
    # It takes its kind of norm from the last layer, which in the published models has attention.
    decoder = model.get_decoder()
    layers = decoder.layers
    decoder.layers = torch.nn.ModuleList(layer for layer in layers if hasattr(layer, "self_attn"))
    head, greedy = MtpModel.from_pretrained(model).eval(), families.recorded(name)["greedy"]
    decoder.layers = layers
    ids = greedy["prompt_ids"] + greedy["ids"]
    found = [guesses(model, head, ids[: PROMPT_TOKENS + count]) for count in range(1, CONTINUATION + 1)]
    return {"digest": families.digest(values), "ids": ids, "guesses": found}


def each_draft_head(scratch: Path) -> dict[str, Any]:
    return {"checkpoints": {name: record(name, scratch / name) for name in HEADS}}
