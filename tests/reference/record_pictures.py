"""What transformers makes of conversations with pictures, in fp32 and with Pillow's filters."""

import copy
import json
from pathlib import Path
from typing import Any

import PIL
import torch
import transformers
from PIL import Image
from safetensors import safe_open

from . import saved
from .models import Model
from .pictures import ALTERNATIVES, CONVERSATIONS, FAMILIES, REAL_CONVERSATIONS, SMOLVLM, STEPS, TOKEN, Family, messages


def skeleton(model: Any, folder: Path) -> dict[str, Any]:
    """The config and the tensors' shapes, as transformers saves them."""
    model.save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}


def inputs(folder: Path, config: Any, turns: list[list[Any]]) -> dict[str, Any]:
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    extra = {"extra_special_tokens": named} if config.model_type == "gemma3" else {}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **extra)
    if (folder / "chat_template.json").exists():
        tokenizer.chat_template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    chat = messages(turns)
    for message in chat:
        message["content"] = [it if "text" in it else {"type": "image"} for it in message["content"]]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    images = [Image.fromarray(item) for turn in turns for item in turn if not isinstance(item, str)]
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if not images:
        return {"input_ids": tokenizer(text, **options)["input_ids"]}
    if config.model_type == "gemma3":
        scaler = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Gemma3Processor(scaler, tokenizer, image_seq_length=config.mm_tokens_per_image)
    elif config.model_type in ("idefics3", "smolvlm"):
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        scaler = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(scaler, tokenizer, image_seq_len=side**2)
    else:
        # Qwen's own processor needs torchvision, for video.
        pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
        first, *rest = text.split("<|image_pad|>")
        tokens = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"])
        ids = tokenizer(first + "".join(map(str.__add__, tokens, rest)), **options)["input_ids"]
        return {"input_ids": ids, "mm_token_type_ids": (ids == TOKEN).int(), **pixels}
    return dict(processor(text=[text], images=[images], **options))


def replies(folder: Path, conversations: dict[str, list[list[Any]]]) -> dict[str, Any]:
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report

    def reply(turns: list[list[Any]]) -> dict[str, Any]:
        given = inputs(folder, model.config, turns)
        steps = {"max_new_tokens": STEPS, "eos_token_id": [], "do_sample": False}
        output = model.eval().generate(**given, **steps, output_logits=True, return_dict_in_generate=True)
        best = [logits[0].log_softmax(-1).topk(ALTERNATIVES) for logits in output.logits]
        return {
            "prompt_ids": given["input_ids"][0].tolist(),
            "ids": [int(step.indices[0]) for step in best],
            "alternatives": [[round(value, 5) for value in step.values.tolist()] for step in best],
        }

    return {name: reply(turns) for name, turns in conversations.items()}


def random_family(family: Family, folder: Path) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(family.settings))
    record = skeleton(
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16), folder / "shape"
    )
    return {
        "replies": replies(saved.write(folder / "model", record, family.files(), family.ranges), CONVERSATIONS),
        **record,
    }


def each_picture(scratch: Path) -> dict[str, Any]:
    return {
        "pillow": PIL.__version__,
        "random": {name: random_family(family, scratch / name) for name, family in FAMILIES.items()},
        "smolvlm": replies(Model("smolvlm", *SMOLVLM).folder(), REAL_CONVERSATIONS),
    }
