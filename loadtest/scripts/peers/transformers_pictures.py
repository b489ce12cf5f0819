"""Draws pictures, or prints the seconds that transformers takes from each picture's file to a first token."""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from reference.pictures import scene


def draw(folder: str, size: str, count: str) -> None:
    """The first is narrow, so that warming up is short."""
    width, height = map(int, size.split("x"))
    for index in range(int(count) + 1):
        Image.fromarray(scene(width, height if index else width // 4, index)).save(
            Path(folder, f"{index}.jpg"), quality=90
        )


def measure(name: str, precision: str, threads: str, question: str, *files: str) -> None:
    torch.set_num_threads(int(threads))
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, precision))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    seconds = []
    for file in files:
        began = time.perf_counter()
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        model.generate(**processor(text=text, images=[Image.open(file)], return_tensors="pt"), max_new_tokens=1)
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds))


if __name__ == "__main__":
    if sys.argv[1] == "draw":
        draw(*sys.argv[2:])
    else:
        measure(*sys.argv[2:])
