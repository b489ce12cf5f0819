"""What diffusers gives for each image, and for each part on the way, in fp32."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, FluxPipeline, FluxTransformer2DModel
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from gpu_check.flux import Flux

from .images import CASES, Case, names_digest, pack, sample


def load_pipeline(folder: Path, dtype: Any = torch.float32) -> Any:
    """The files lack only the VAE's encoder."""
    classes = {"text_encoder": CLIPTextModel, "text_encoder_2": T5EncoderModel, "vae": AutoencoderKL}
    parts = {}
    for name, kind in (classes | {"transformer": FluxTransformer2DModel}).items():
        options = {"low_cpu_mem_usage": False} if name == "vae" else {}
        parts[name], report = kind.from_pretrained(
            folder / name, torch_dtype=dtype, output_loading_info=True, **options
        )
        assert all(name == "vae" and key.startswith("encoder.") for key in report["missing_keys"]), report
    return FluxPipeline.from_pretrained(folder, **parts)


def record(case: Case, scratch: Path) -> dict[str, Any]:
    """The parts are those of the last image."""
    pipeline = load_pipeline(case.write(scratch))
    parts: dict[str, Any] = {}
    peaks: dict[str, int] = {}

    def keep(module: Any, name: str, pick: Any, into: dict[str, Any] = parts) -> None:
        module.register_forward_hook(lambda _, inputs, output: into.update({name: pick(inputs, output)}))

    def keep_latent(_: object, step: int, __: object, state: dict[str, Any]) -> dict[str, Any]:
        parts[f"latent-{step + 1}"] = state["latents"][-1]
        return state

    keep(pipeline.text_encoder, "clip", lambda _, output: output.pooler_output[0])
    keep(pipeline.text_encoder_2, "t5", lambda _, output: output[0][0])
    keep(pipeline.vae.decoder, "decoded", lambda _, output: output[-1].permute(1, 2, 0))
    t5_mlp = pipeline.text_encoder_2.encoder.block[0].layer[1].DenseReluDense
    keep(t5_mlp.wo, "t5-mlp", lambda inputs, _: int(inputs[0].abs().max()), peaks)
    keep(pipeline.text_encoder_2.encoder.final_layer_norm, "t5", lambda inputs, _: int(inputs[0].abs().max()), peaks)
    keep(pipeline.transformer.norm_out, "transformer", lambda inputs, _: int(inputs[0].abs().max()), peaks)
    request = dict(case.request)
    generator = torch.Generator("cpu").manual_seed(request.pop("seed"))
    image = pipeline(**request, generator=generator, callback_on_step_end=keep_latent).images[-1]
    samples = {name: pack(sample(values.numpy()).astype("<f4")) for name, values in parts.items()}
    return {"peaks": peaks, "parts": samples, "pixels": pack(np.asarray(image))}


def published(pipeline: Flux) -> dict[str, Any]:
    """The tensors that the libraries' classes have at the published sizes."""
    configs = pipeline.configs()
    with torch.device("meta"):
        parts = {
            "text_encoder": CLIPTextModel(CLIPTextConfig(**configs["text_encoder/config.json"])),
            "text_encoder_2": T5EncoderModel(T5Config(**configs["text_encoder_2/config.json"])),
            "transformer": FluxTransformer2DModel.from_config(configs["transformer/config.json"]),
            "vae": AutoencoderKL.from_config(configs["vae/config.json"]),
        }
    # T5's table has a second name.
    unused = {"vae": ("encoder.",), "text_encoder_2": ("encoder.embed_tokens.",)}
    return {
        part: names_digest({
            name: tuple(it.shape) for name, it in model.named_parameters() if not name.startswith(unused.get(part, ()))
        })
        for part, model in parts.items()
    }  # fmt: skip


def each_image(scratch: Path) -> dict[str, Any]:
    return {
        "diffusers": version("diffusers"),
        "published": {name: published(Flux(name, is_dev=name == "dev")) for name in ("schnell", "dev")},
        "cases": {name: record(case, scratch) for name, case in CASES.items()},
    }
