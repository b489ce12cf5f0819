"""Where `plan` puts the parts of FLUX.1, at its published sizes."""

import pytest

from gpu_check.flux import Flux
from support.plans import plan, refusal

# The transformer's count is half of the bytes in dev's published index. Then T5's encoder, CLIP and the VAE's decoder.
DEV_PARAMETERS = 23_802_816_640 // 2 + 4_762_310_656 + 123_060_480 + 49_545_475


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    return Flux("dev", is_dev=True).write_configs(tmp_path_factory.mktemp("dev"))


def cards(count, gib):
    return ("--gpu-count", count, "--gpu-memory", f"{gib}GiB")


def test_one_large_card_holds_everything(dev):
    result = plan(dev, *cards(8, 80))
    assert (result["task"], result["num_shard"], result["parameters"]) == ("image", 1, DEV_PARAMETERS)
    assert result["image"] == {"max_size": {"width": 2048, "height": 1024}, "text_encoder_device": "cuda"}
    # The tables of token embeddings stay in their files.
    tables = 32128 * 4096 + 49408 * 768
    assert result["shards"][0]["weights_bytes"] == pytest.approx(2 * (DEV_PARAMETERS - tables), rel=0.001)


@pytest.mark.parametrize(
    ("count", "flags", "shards", "text_encoders"),
    [
        (8, (), 5, "cuda"),
        (8, ("--quantize", "int8"), 3, "cuda"),
        (8, ("--text-encoder-device", "cpu"), 4, "cpu"),
        (4, (), 4, "cpu"),
        (2, ("--quantize", "int8"), 2, "cpu"),
    ],
    ids=str,
)
def test_cards_of_11_gb(dev, count, flags, shards, text_encoders):
    result = plan(dev, *cards(count, 11), "--dtype", "float16", *flags)
    assert (result["num_shard"], result["image"]["text_encoder_device"]) == (shards, text_encoders)
    assert all(shard["weights_bytes"] + shard["workspace_bytes"] < 11 << 30 for shard in result["shards"])


def test_what_does_not_fit_says_by_how_much_and_what_would(dev):
    message = refusal(dev, *cards(2, 11))
    assert "the fullest of 2 GPUs needs" in message
    changes = [line.partition("  (")[0].split() for line in message.partition("any of:\n")[2].splitlines()]
    rounding = [change for change in changes if "--quantize" in change]
    assert rounding
    assert all(plan(dev, *cards(2, 11), *change)["num_shard"] <= 2 for change in rounding)


def test_memory_grows_no_faster_than_the_pixels(dev):
    sizes = ("512x512", "1024x1024", "2048x2048")
    small, usual, large = (
        plan(dev, *cards(1, 80), "--max-image-size", it)["shards"][0]["workspace_bytes"] for it in sizes
    )
    assert small < usual < large
    assert large - usual <= 4.05 * (usual - small)
