"""Embeds texts in this process with one library, in batches of 32. It prints the seconds and the first vectors.

Usage: embedders.py LIBRARY MODEL ONNX_MODEL TEXTS_FILE THREADS
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

BATCH = 32

Embedder = Callable[[list[str]], Any]


def file(model: str, name: str) -> str:
    return str(Path(model) / name) if Path(model).is_dir() else hf_hub_download(model, name)


def sentence_transformers(model: str, _onnx: str, threads: int) -> Embedder:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    loaded = SentenceTransformer(model, device="cpu")
    return lambda texts: loaded.encode(texts, batch_size=BATCH)


def mean_pooled(model: str, states_of: Callable[[dict[str, Any]], Any]) -> Embedder:
    tokenizer = Tokenizer.from_file(file(model, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> Any:
        encodings = tokenizer.encode_batch_fast(texts)
        ids, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])
        states = states_of({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def onnx_runtime(model: str, onnx: str, threads: int) -> Embedder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file(onnx, "onnx/model.onnx"), options, ["CPUExecutionProvider"])
    return mean_pooled(model, lambda inputs: session.run(None, inputs)[0])


def open_vino(model: str, onnx: str, threads: int) -> Embedder:
    # Importing it would otherwise report to Intel.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    # It would otherwise choose bfloat16 where the processor has it, and one thread for each physical core.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    core = openvino.Core()
    graph = core.read_model(Path(file(onnx, "onnx/model.onnx")).read_bytes())
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return mean_pooled(model, lambda inputs: request.infer(inputs, share_outputs=True)[0])


LIBRARIES = {"sentence-transformers": sentence_transformers, "onnxruntime": onnx_runtime, "openvino": open_vino}


def main() -> None:
    library, model, onnx, texts_file, threads = sys.argv[1:]
    embed, texts = LIBRARIES[library](model, onnx, int(threads)), json.loads(Path(texts_file).read_text())
    # The longest too, so that its buffers have their full size.
    embed(sorted(texts, key=len)[-BATCH:])
    started = time.perf_counter()
    batches = [embed(texts[first : first + BATCH]) for first in range(0, len(texts), BATCH)]
    print(json.dumps({"seconds": time.perf_counter() - started, "vectors": batches[0].tolist()}))


if __name__ == "__main__":
    main()
