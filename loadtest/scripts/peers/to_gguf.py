"""Converts a SmolLM2 or SmolVLM checkpoint to GGUF, which both peers load.

Usage: to_gguf.py MODEL F16|Q8_0|Q4_0 FOLDER. MODEL is a hub id or a folder; FOLDER gets model.gguf and tokenizer.json,
and for SmolVLM's vision tower mmproj.gguf.
"""

import json
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

TOWER = ("model.vision_model.", "model.connector.")


def locate(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def read_json(model: str, name: str) -> Any:
    return json.loads(locate(model, name).read_text())


def tensors(model: str) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yields each tensor by name, widened to f32. numpy has no bf16, so the file is read directly."""
    raw = np.memmap(locate(model, "model.safetensors"), mode="r")
    (size,) = struct.unpack("<Q", bytes(raw[:8]))
    for name, entry in json.loads(bytes(raw[8 : 8 + size])).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}: only bf16 checkpoints can be converted")
        start, end = (8 + size + offset for offset in entry["data_offsets"])
        bits = raw[start:end].view(np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, model: str) -> None:
    tokenizer = read_json(model, "tokenizer.json")
    vocab = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in range(len(vocab))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    if template := read_json(model, "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def add_weights(writer: gguf.GGUFWriter, model: str, config: dict[str, Any], kind: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for stored_name, values in tensors(model):
        if stored_name.startswith(TOWER):
            continue
        name = stored_name.replace("text_model.", "")
        if heads := rotated_heads.get(name.split(".")[-2]):  # GGUF interleaves the two halves that RoPE rotates.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = "F32" if values.ndim == 1 else kind
        if stored == "Q4_0" and "embed_tokens" in name:  # As llama-quantize does for the output layer.
            stored = "Q8_0"
        dtype = gguf.GGMLQuantizationType[stored]
        packed = gguf.quantize(np.ascontiguousarray(values), dtype)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), packed, raw_dtype=dtype)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tower(model: str, config: dict[str, Any], path: Path) -> None:
    tower, processor = config["vision_config"], read_json(model, "preprocessor_config.json")
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(tower["image_size"])
    writer.add_vision_patch_size(tower["patch_size"])
    writer.add_vision_embedding_length(tower["hidden_size"])
    writer.add_vision_feed_forward_length(tower["intermediate_size"])
    writer.add_vision_block_count(tower["num_hidden_layers"])
    writer.add_vision_head_count(tower["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(tower["layer_norm_eps"])
    writer.add_vision_preproc_image_size(processor["size"]["longest_edge"])
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["num_hidden_layers"])
    for name, values in tensors(model):
        if name.startswith(TOWER):
            stored = values if values.ndim == 1 or ".embeddings." in name else values.astype(np.float16)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored)
    finish(writer)


def main(model: str, kind: str, folder: str) -> None:
    config = read_json(model, "config.json")
    if config["model_type"] == "idefics3":
        write_tower(model, config, Path(folder, "mmproj.gguf"))
        config = config["text_config"]
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{model} is not shaped like SmolLM2 (Llama without RoPE scaling), so it cannot be converted")
    partial = Path(folder, "model.gguf.partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(model)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    add_shape(writer, config)
    add_tokenizer(writer, model)
    add_weights(writer, model, config, kind)
    finish(writer)
    shutil.copyfile(locate(model, "tokenizer.json"), Path(folder, "tokenizer.json"))
    partial.rename(Path(folder, "model.gguf"))


if __name__ == "__main__":
    main(*sys.argv[1:])
