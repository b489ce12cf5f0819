"""Records what transformers computes in fp32 into data/. Run it with `tests/run references`."""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from . import DATA, evaluation, templates
from .models import SMOL_135M, SMOL_360M, Model
from .random_llama import CHECKPOINTS, RandomLlama

PROSE_TOKENS = 1500
TEXTS = ["The capital of France is", "def fibonacci(n):\n    ", "In 1905, Albert Einstein published"]
QUESTIONS = ["Why is the sky blue?", "Write a short poem about a lighthouse."]


def load_model(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def load_tokenizer(folder: Path) -> Any:
    """tokenizer.json as published. AutoTokenizer would rebuild it as GPT-2's, and lose its rule for digits."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def scored(model: Any, ids: list[int]) -> dict[str, Any]:
    """The log-probability of each token after the first."""
    logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return {"ids": ids, "logprobs": [round(float(row[token]), 5) for row, token in zip(logprobs, ids[1:], strict=True)]}


def greedy(model: Any, prompt: list[int], count: int) -> dict[str, Any]:
    """A continuation that runs past end tokens, with how close the second choice came at each step."""
    result: dict[str, list[Any]] = {"prompt_ids": prompt, "ids": [], "logprobs": [], "runners_up": [], "margins": []}
    fed, cache = prompt, None
    for _ in range(count):
        output = model(torch.tensor([fed]), past_key_values=cache, use_cache=True)
        (best, second), (token, runner_up) = (part.tolist() for part in output.logits[0, -1].log_softmax(-1).topk(2))
        result["ids"].append(token)
        result["logprobs"].append(round(best, 5))
        result["runners_up"].append(runner_up)
        result["margins"].append(round(best - second, 5))
        fed, cache = [token], output.past_key_values
    return result


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> list[int]:
    return list(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
    )


def published(source: Model) -> dict[str, Any]:
    model, tokenizer = load_model(source.folder()), load_tokenizer(source.folder())
    prose = tokenizer.encode((Path(__file__).parent / "prose.txt").read_text())
    assert len(prose) >= PROSE_TOKENS, f"prose.txt has only {len(prose)} tokens"
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts: list[tuple[dict[str, Any], list[int]]] = [({"prompt": text}, tokenizer.encode(text)) for text in TEXTS]
    prompts += [({"messages": messages}, chat_ids(tokenizer, messages)) for messages in conversations]
    continuations = [{"input": given, **greedy(model, ids, 40)} for given, ids in prompts]
    for continuation in continuations:
        continuation["text"] = tokenizer.decode(continuation["ids"], skip_special_tokens=True)
    return {
        "model": source.hub_id,
        "commit": source.commit,
        "scored": scored(model, prose[:PROSE_TOKENS]),
        "greedy": continuations,
    }


def random_checkpoint(checkpoint: RandomLlama, folder: Path) -> dict[str, Any]:
    model = load_model(checkpoint.write(folder))
    return {
        "digest": checkpoint.digest(),
        "scored": scored(model, checkpoint.prompt(200)),
        "greedy": [greedy(model, checkpoint.prompt(37), 24)],
    }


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


def main() -> None:
    with torch.inference_mode(), tempfile.TemporaryDirectory() as scratch:
        rendered = {name: renderings(variant, Path(scratch, name)) for name, variant in templates.VARIANTS.items()}
        save("templates", {"model": SMOL_135M.hub_id, "commit": SMOL_135M.commit, "variants": rendered})
        outputs = {name: random_checkpoint(each, Path(scratch, name)) for name, each in CHECKPOINTS.items()}
        save("random-llama", {"checkpoints": outputs})
        save("lm-eval", evaluated(SMOL_135M))
        for source in (SMOL_135M, SMOL_360M):
            save(source.name, published(source))


if __name__ == "__main__":
    main()
