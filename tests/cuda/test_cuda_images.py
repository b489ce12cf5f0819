"""FLUX.1 on the stand-in, against diffusers."""

import pytest

from emulation import SMALL_BUDGETS
from reference.images import CASES
from support.images import check_recorded, tracing

TURING = "7.5,7.5,7.5"


@pytest.mark.parametrize(
    ("name", "gpus", "flags", "tolerance"),
    [
        ("dev", "9.0", (), 0.015),
        ("dev", TURING, ("--num-shard", 3), 0.002),
        ("dev", TURING, ("--num-shard", 2, "--text-encoder-device", "cpu", "--quantize", "int8"), 0.03),
        ("wide-vae", "8.0", ("--dtype", "float16"), 0.002),
        ("overflowing", TURING, ("--num-shard", 2), 0.003),
    ],
    ids=str,
)
def test_each_part_agrees_with_diffusers(host, tmp_path, name, gpus, flags, tolerance):
    # Warm-up makes the largest image, which on a CPU must be a small one.
    request = CASES[name].request
    limits = (
        f"--max-image-size={request['width']}x{request['height']}",
        f"--max-input-tokens={request['max_sequence_length']}",
    )
    variables = {"STANDIN_GPUS": gpus, **tracing(tmp_path)}
    client = host.serve(CASES[name].write(tmp_path), *limits, *flags, without=SMALL_BUDGETS, **variables).ready()
    assert client.get("/info").json()["model_dtype"] == ("bfloat16" if gpus == "9.0" else "float16")
    held = host.used_bytes()
    check_recorded(client, name, tmp_path, tolerance)
    assert host.used_bytes() == held, "all memory is set aside before it is ready"
