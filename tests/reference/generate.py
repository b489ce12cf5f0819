"""Records what transformers computes in fp32 into data/. Run it with `tests/run references [FILE...]`."""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from . import DATA, experts, families, hybrids, mixed_attention, nvfp4, packers, templates
from .inference import greedy, load_model, scored
from .models import GPT2, GRANITE_MOE, SMOL_135M, SMOL_360M, Model
from .random_llama import CHECKPOINTS, RandomLlama
from .record_adapters import each_adapter
from .record_draft_heads import each_draft_head
from .record_encoders import each_encoder
from .record_images import each_image
from .record_layouts import each_layout, each_packed_layout
from .record_pictures import each_picture
from .record_retrieval import each_retriever

PROSE_TOKENS = 1500
TEXTS = ["The capital of France is", "def fibonacci(n):\n    ", "In 1905, Albert Einstein published"]
QUESTIONS = ["Why is the sky blue?", "Write a short poem about a lighthouse."]


def load_tokenizer(folder: Path) -> Any:
    """tokenizer.json as published. AutoTokenizer would rebuild it as GPT-2's, and lose its rule for digits."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> list[int]:
    return list(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
    )


def published(source: Model, system: str | None = None) -> dict[str, Any]:
    model, tokenizer = load_model(source.folder()), load_tokenizer(source.folder())
    prose = tokenizer.encode((Path(__file__).parent / "prose.txt").read_text())
    length = min(PROSE_TOKENS, model.config.max_position_embeddings - 1)
    assert len(prose) >= length, f"prose.txt has only {len(prose)} tokens"
    opening = [{"role": "system", "content": system}] if system else []
    questions = QUESTIONS if tokenizer.chat_template else []
    conversations = [[*opening, {"role": "user", "content": question}] for question in questions]
    prompts: list[tuple[dict[str, Any], list[int]]] = [({"prompt": text}, tokenizer.encode(text)) for text in TEXTS]
    prompts += [({"messages": messages}, chat_ids(tokenizer, messages)) for messages in conversations]
    continuations = [{"input": given, **greedy(model, ids, 40)} for given, ids in prompts]
    for continuation in continuations:
        continuation["text"] = tokenizer.decode(continuation["ids"], skip_special_tokens=True)
    return {
        "model": source.hub_id,
        "commit": source.commit,
        "scored": scored(model, prose[:length]),
        "greedy": continuations,
    }


def random_checkpoint(checkpoint: RandomLlama, folder: Path) -> dict[str, Any]:
    model = load_model(checkpoint.write(folder))
    return {
        "digest": checkpoint.digest(),
        "scored": scored(model, checkpoint.prompt(200)),
        "greedy": [greedy(model, checkpoint.prompt(37), 24)],
    }


def save_random(family: families.Family, folder: Path) -> Path:
    config = AutoConfig.for_model(family.model_type, **copy.deepcopy(family.settings))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(families.draw(name, list(parameter.shape))))
    model.save_pretrained(folder)
    return folder


def saved_checkpoint(model: Any, folder: Path, packed_into: Path | None = None) -> dict[str, Any]:
    """What `folder` holds and what `model` makes of it. Tensors that no seed gives go into a file of their own."""
    saved = safetensors.torch.load_file(folder / "model.safetensors").items()
    stored = {name: (it.view(torch.uint8) if it.dtype == torch.float8_e4m3fn else it).numpy() for name, it in saved}
    drawn = {name: families.draw(name, list(values.shape)) for name, values in stored.items() if values.ndim}
    packed = {name: values for name, values in stored.items() if drawn[name].tobytes() != values.tobytes()}
    assert bool(packed) == bool(packed_into)
    if packed_into:
        save_file(packed, packed_into)
    return {
        "config": json.loads((folder / "config.json").read_text()),
        "shapes": {name: values.shape for name, values in stored.items() if name not in packed},
        "digest": families.digest(stored),
        "scored": scored(model, families.prompt(100)),
        "greedy": greedy(model, families.prompt(37), 12),
    }


def each_family(scratch: Path) -> dict[str, Any]:
    folders = {name: save_random(family, scratch / name) for name, family in families.FAMILIES.items()}
    return {"checkpoints": {name: saved_checkpoint(load_model(folder), folder) for name, folder in folders.items()}}


def each_format(scratch: Path) -> dict[str, Any]:
    families.PACKED.mkdir(exist_ok=True)
    checkpoints = {}
    for name, form in families.FORMATS.items():
        model = packers.pack(save_random(form.family, scratch / f"{name}-dense"), form, scratch / name)
        checkpoints[name] = saved_checkpoint(model, scratch / name, families.PACKED / f"{name}.safetensors")
    libraries = ("auto-gptq", "autoawq", "compressed-tensors", "gptqmodel")
    return {"packers": {library: version(library) for library in libraries}, "checkpoints": checkpoints}


def llama_cpp_errors(source: Model) -> dict[str, Any]:
    """How far llama.cpp's formats move the log-probabilities of the prose. Both keep the output layer in Q8_0."""
    from gguf import GGMLQuantizationType, quants

    ids = load_tokenizer(source.folder()).encode((Path(__file__).parent / "prose.txt").read_text())[:PROSE_TOKENS]
    exact, errors = torch.tensor(scored(load_model(source.folder()), ids)["logprobs"]), {}
    for form in ("Q8_0", "Q4_0"):
        model = load_model(source.folder())
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                kind = GGMLQuantizationType[form if ".layers." in name else "Q8_0"]
                weight.data = torch.from_numpy(quants.dequantize(quants.quantize(weight.data.numpy(), kind), kind))
        errors[form] = round(float((torch.tensor(scored(model, ids)["logprobs"]) - exact).abs().mean()), 5)
    return {"model": source.hub_id, "commit": source.commit, "gguf": version("gguf"), "errors": errors}


def converted_pickles(scratch: Path) -> dict[str, Any]:
    """Runs the command that the server prints for pickled weights, on a tied model in two files."""
    folder = scratch / "it's [pickled]"
    state = list(load_model(save_random(families.FAMILIES["llama-3"], folder)).half().state_dict().items())
    (folder / "model.safetensors").unlink()
    for part in (1, 2):
        torch.save(dict(state[part - 1 :: 2]), folder / f"pytorch_model-0000{part}-of-00002.bin")
    subprocess.run([sys.executable, "-c", families.CONVERSION, folder], check=True)
    return {"script": families.CONVERSION, "digest": families.digest(load_file(folder / "model.safetensors"))}


def renderings(variant: templates.Variant, folder: Path) -> list[dict[str, Any]]:
    tokenizer = load_tokenizer(variant.write(SMOL_135M.folder(), folder))
    tools = templates.TOOLS if variant.tools else None
    return [
        {
            "text": tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False),
            "ids": chat_ids(tokenizer, messages, tools=tools),
        }
        for messages in templates.CONVERSATIONS
    ]


def evaluated(source: Model) -> dict[str, Any]:
    """What lm-eval's transformers back end scores."""
    from lm_eval.models.huggingface import HFLM

    from . import evaluation

    backend = HFLM(load_model(source.folder()), tokenizer=load_tokenizer(source.folder()), device="cpu")
    return {
        "model": source.hub_id,
        "commit": source.commit,
        "lm_eval": version("lm_eval"),
        **evaluation.evaluate(backend),
    }


def layout(value: Any, indent: str = "") -> str:
    """JSON with a line for each key, and each list of numbers on one line."""
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[" + ", ".join(layout(item, indent) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def save(name: str, content: dict[str, Any]) -> None:
    libraries = {library: version(library) for library in ("transformers", "torch", "tokenizers", "numpy", "jinja2")}
    path = DATA / f"{name}.json"
    path.write_text(layout({"libraries": libraries, **content}) + "\n", encoding="utf-8")
    print(f"wrote {path}")


def each_template(scratch: Path) -> dict[str, Any]:
    rendered = {name: renderings(variant, scratch / name) for name, variant in templates.VARIANTS.items()}
    return {"model": SMOL_135M.hub_id, "commit": SMOL_135M.commit, "variants": rendered}


def each_random_llama(scratch: Path) -> dict[str, Any]:
    return {"checkpoints": {name: random_checkpoint(each, scratch / name) for name, each in CHECKPOINTS.items()}}


FILES: dict[str, Callable[[Path], dict[str, Any]]] = {
    "templates": each_template,
    "random-llama": each_random_llama,
    "families": each_family,
    "experts": lambda scratch: each_layout(experts.FAMILIES, experts.OMISSIONS, scratch, experts.fused),
    "expert-formats": lambda scratch: each_packed_layout(experts.FORMATS, scratch),
    "mixed-attention": lambda scratch: each_layout(mixed_attention.FAMILIES, mixed_attention.OMISSIONS, scratch),
    "hybrids": lambda scratch: each_layout(hybrids.FAMILIES, hybrids.RECORDED, scratch, hybrids.fused),
    "nvfp4": lambda scratch: each_packed_layout(nvfp4.FORMATS, scratch),
    "draft-heads": each_draft_head,
    "encoders": each_encoder,
    "retrieval": each_retriever,
    "pictures": each_picture,
    "images": each_image,
    "pickles": converted_pickles,
    "lm-eval": lambda _: evaluated(SMOL_135M),
    "llama-cpp": lambda _: llama_cpp_errors(SMOL_135M),
    SMOL_135M.name: lambda _: published(SMOL_135M),
    SMOL_360M.name: lambda _: published(SMOL_360M),
    GPT2.name: lambda _: published(GPT2),
    # Its template's own system message has the day's date.
    GRANITE_MOE.name: lambda _: published(GRANITE_MOE, system="You are a helpful AI assistant."),
    # Last, since GPTQModel changes torch's and transformers' settings when it is imported. PEFT imports it.
    "formats": each_format,
    "adapters": lambda scratch: each_adapter(scratch, save_random),
}


def main() -> None:
    for name in sys.argv[1:] or FILES:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            save(name, FILES[name](Path(scratch)))


if __name__ == "__main__":
    main()
