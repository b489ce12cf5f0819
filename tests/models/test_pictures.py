"""Models that take pictures give what transformers gives, from the pixels that Pillow gives."""

import base64
import io
import json
import os
import signal

import httpx
import numpy as np
import pytest
from PIL import Image, ImageOps

from reference.models import Model
from reference.pictures import CONVERSATIONS, FAMILIES, SMOLVLM, request, scene, write
from support import in_parallel
from support.fleet import Fleet
from support.recorded import chat, check_pictures, outcome
from support.redis import Redis

# Keys and values are kept in 16 bits.
MEAN, WORST = 0.003, 0.02


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def served(module_services, tmp_path_factory):
    names = ("idefics3", "qwen3-vl", "gemma3")
    servers = {
        name: module_services.serve(write(name, tmp_path_factory.mktemp("model")), "--threads", 1) for name in names
    }
    return {name: server.ready() for name, server in servers.items()}


def test_smolvlm(services):
    client = services.serve(Model("smolvlm", *SMOLVLM).folder(), "--max-total-tokens", 1024).ready()
    check_pictures(client, "smolvlm", 0.02, 0.08)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(services, tmp_path, name, shards):
    check_pictures(
        services.serve(write(name, tmp_path), "--num-shard", shards, "--threads", 1).ready(), name, MEAN, WORST
    )


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "qwen3.5", "gemma3"])
def test_chunks_cache_hits_and_other_requests_change_no_bit(services, tmp_path, name):
    """Each longer question moves the edges of blocks and chunks within the pictures."""
    model, picture = write(name, tmp_path), scene(70, 50)
    asked = [[["x" * length, picture, scene(20, 40, length % 2), "?"]] for length in range(1, 9)]
    alone = services.serve(model, "--threads", 1, "--no-prefix-cache").ready()
    expected = [outcome(alone, turns) for turns in asked]
    client = services.serve(model, "--threads", 2, "--max-batch-prefill-tokens", 19, "--max-batch-size", 3).ready()
    for _ in range(2):
        assert in_parallel(lambda turns: outcome(client, turns), asked) == expected
    # These part from the others at the second picture.
    for length in (3, 8):
        turns = [["x" * length, picture, scene(20, 40, 5), "?"]]
        assert outcome(client, turns) == outcome(alone, turns) != expected[length - 1]


def test_the_next_turn_costs_only_its_new_text(served):
    client, first = served["qwen3-vl"], [scene(90, 90, 7), "What is this?"]
    tokens = chat(client, [first])["usage"]["prompt_tokens"]
    assert cached(chat(client, [first, ["Shapes."], ["Which?"]])) >= tokens // 16 * 16
    other = scene(90, 90, 7)
    other[-1, -1, 0] ^= 1
    assert cached(chat(client, [[other, first[1]]])) == 0
    assert cached(chat(client, [first], cache_salt="another")) == 0


def test_a_placeholder_typed_as_text_takes_no_rows(served):
    client, picture = served["idefics3"], scene(30, 30)
    plain, typed = (chat(client, [[text, picture, text]])["prompt_token_ids"] for text in ("#", "<image>"))
    assert typed == [259 if token == 3 + ord("#") else token for token in plain]
    # Had they taken any rows, the blocks that hold them would have the picture's key.
    replies = [chat(client, [["<image>" * 32, scene(30, 30, seed)]]) for seed in (1, 2)]
    assert [cached(reply) for reply in replies] == [0, 32]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "size", "steps", "kind"),
    [
        ("gemma3", (301, 7), [(32, 32)], Image.Resampling.BILINEAR),
        ("gemma3", (1, 1), [(32, 32)], Image.Resampling.BILINEAR),
        # These two are on each side of the rule by which rows go first.
        ("gemma3", (42, 52), [(32, 32)], Image.Resampling.BILINEAR),
        ("gemma3", (42, 53), [(32, 32)], Image.Resampling.BILINEAR),
        ("gemma3", (3, 590), [(32, 32)], Image.Resampling.BILINEAR),
        ("qwen3-vl", (500, 333), [(72, 48)], Image.Resampling.BICUBIC),
        ("qwen3-vl", (5, 11), [(16, 40)], Image.Resampling.BICUBIC),
        # 4.5 and 5.5 tokens round to even counts.
        ("qwen3-vl", (36, 44), [(32, 48)], Image.Resampling.BICUBIC),
        ("idefics3", (640, 333), [(72, 38), (72, 48)], Image.Resampling.LANCZOS),
        ("idefics3", (10, 31), [(24, 72)], Image.Resampling.LANCZOS),
    ],
    ids=str,
)
def test_scaling_gives_pillows_bytes(served, name, size, steps, kind):
    """A picture that is at its final size is not scaled again, and one wrong byte would change the last bits."""
    image = original = Image.fromarray(np.random.RandomState(0).randint(0, 256, (*size[::-1], 3), dtype=np.uint8))
    for step in steps:
        image = image.resize(step, kind)
    assert outcome(served[name], [[saved(original)]]) == outcome(served[name], [[saved(image)]])


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def as_shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


RGB = Image.fromarray(scene(48, 32))
RGBA = Image.fromarray(np.dstack([scene(48, 32), np.arange(32 * 48).reshape(32, 48).astype(np.uint8)]))
LOSSLESS = {
    **{f"orientation {it}": saved(RGB, **turned(it)) for it in range(1, 9)},
    **{mode: saved(RGBA.convert(mode)) for mode in ("RGBA", "LA", "L", "1")},
    "palette with alpha": saved(RGBA.quantize(64)),
    "one clear colour": saved(RGB, transparency=(220, 20, 30)),
    "webp": saved(RGBA, "WEBP", lossless=True, exact=True, **turned(6)),
    "lossy webp": saved(RGB, "WEBP"),
    "gif": saved(RGB.quantize(16), "GIF", transparency=2),
    "animation": saved(RGB, "GIF", save_all=True, append_images=[ImageOps.mirror(RGB)]),
}
JPEG = {
    "phone": saved(RGB, "JPEG", quality=92, **turned(6)),
    "progressive": saved(RGB, "JPEG", progressive=True, subsampling=0),
    "grey": saved(RGB.convert("L"), "JPEG"),
    "cmyk": saved(
        Image.merge("CMYK", [*ImageOps.invert(RGB).split(), RGB.convert("L").point(lambda it: it // 3)]), "JPEG"
    ),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_file_gives_the_pixels_that_a_viewer_shows(served, name):
    assert outcome(served["qwen3-vl"], [[LOSSLESS[name]]]) == outcome(served["qwen3-vl"], [[as_shown(LOSSLESS[name])]])


@pytest.mark.parametrize("name", JPEG)
def test_a_jpeg_differs_only_as_decoders_do(served, name):
    def scores(picture):
        [choice] = outcome(served["qwen3-vl"], [[picture]])
        return np.array([each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]])

    ours, shown = scores(JPEG[name]), as_shown(JPEG[name])
    right, wrong = (abs(ours - scores(pixels)).max() for pixels in (shown, shown[::-1, ::-1]))
    print(f"{right:.4f} from Pillow's pixels, and {wrong:.4f} from those turned round")
    assert right < 0.01 < wrong


@pytest.mark.parametrize("name", ["phone", "progressive"])
def test_a_jpeg_may_have_more_after_its_end_but_may_not_be_cut_short(served, name):
    client, file = served["qwen3-vl"], JPEG[name]
    assert outcome(client, [[file + b"\0\xff\xda a phone's own data"]]) == outcome(client, [[file]])
    url = "data:image/jpeg;base64," + base64.b64encode(file[: len(file) * 3 // 4]).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert "cannot be decoded" in httpx.post(f"{client.url}/v1/chat/completions", json={"messages": messages}).text


def test_a_stream_with_pictures_survives_its_shard(services, tmp_path):
    server = services.serve(write("qwen3-vl", tmp_path), "--num-shard", 2, "--threads", 1)
    client, fields = server.ready(), {"max_tokens": 300, "temperature": 1, "seed": 3}
    [expected] = outcome(client, CONVERSATIONS["history"], **fields)
    response = client.send(
        "/v1/chat/completions", request(CONVERSATIONS["history"], stream=True, **fields)
    ).getresponse()
    ids, has_struck = [], False
    for line in response:
        if line.startswith(b"data: {"):
            ids += json.loads(line[5:])["choices"][0].get("token_ids") or []
        if ids and not has_struck:
            os.kill(server.shard_pids()[1], signal.SIGKILL)
            has_struck = True
    assert ids == expected["token_ids"]
    assert server.event("lost the shards")["requests"] == 1


def test_a_router_forwards_pictures_to_another(services, served, tmp_path):
    fleet = Fleet(services, write("gemma3", tmp_path), services.enter_context(Redis()))
    _, other = (process.ready() for process in fleet.owner_and_other())
    assert outcome(other, CONVERSATIONS["history"]) == outcome(served["gemma3"], CONVERSATIONS["history"])
