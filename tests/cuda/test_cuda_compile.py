"""What NVIDIA's own compiler and headers say of the kernels."""

import ctypes
import re
import subprocess

import pytest

from emulation import KERNELS, build, build_folder, nvrtc_folder
from support import in_parallel

TARGETS = [(75, "f16"), *((sm, half) for sm in (80, 89, 90, 100) for half in ("bf16", "f16"))]
LAYERS = {
    "delta_net.cu": {"delta_convolve", "delta_scan", "delta_gate"},
    "experts.cu": {"choose_experts", *(f"grouped_{name}_64x64" for name in ("dense", "int4", "int8", "fp8", "fp4"))},
    "images.cu": {"gather_patches", "biased_full_attention_64", "lean_full_attention_128", "lean_full_attention_512"},
}

SPILLING_KERNEL = """
#include "primitives.cuh"
struct Params { float* values; };
KERNEL_RESIDENT(spilling, 1024, 2, Params) {
    float kept[96];
    _Pragma("unroll") for (int i = 0; i < 96; i++) kept[i] = p.values[i * 1024 + threadIdx.x];
    sync_block();
    _Pragma("unroll") for (int i = 0; i < 96; i++) p.values[i * 999 + threadIdx.x] = kept[i];
}
"""


def strings(texts):
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_kernels(source, sm, half):
    """The bytes that each kernel spills, from the log of ptxas."""
    ctypes.CDLL(str(next(nvrtc_folder().glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(nvrtc_folder() / "libnvrtc.so.13"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"all.cu", 0, None, None) == 0
    options = [f"--gpu-architecture=sm_{sm}", f"-DHALF_IS_BF16={int(half == 'bf16')}", "--std=c++17", "-default-device"]
    options += [f"-I{KERNELS}", "--ptxas-options=-v", "--no-cache"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert status == 0, log
    assert "warning" not in log, log
    found = re.findall(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads", log)
    return {name: int(stores) + int(loads) for name, stores, loads in found}


@pytest.fixture(scope="module")
def spills():
    source = (KERNELS / "all.cu").read_text()
    return dict(zip(TARGETS, in_parallel(lambda target: compile_kernels(source, *target), TARGETS, 4), strict=True))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: "sm_{}-{}".format(*target))
def test_every_kernel_compiles_without_spills(spills, target):
    sources = {path.name for path in KERNELS.glob("*.cu")} - {"all.cu", "attention.cu", "quantized.cu", *LAYERS}
    assert set(re.findall(r'#include "(.*)"', (KERNELS / "all.cu").read_text())) >= sources
    declared = {
        name for file in sources for name in re.findall(r"^KERNEL\w*\((\w+),", (KERNELS / file).read_text(), re.M)
    }
    assert spills[target].keys() >= declared
    assert {name: spilt for name, spilt in spills[target].items() if spilt} == {}


@pytest.mark.parametrize("target", TARGETS, ids="sm_{0[0]}-{0[1]}".format)
def test_attention_compiles_without_spills(target):
    found = compile_kernels((KERNELS / "attention.cu").read_text(), *target)
    sizes = (32, 64, 96, 128, 256, 512)
    absent = {f"{kind}_attention_{size}" for kind in ("prefill", "decode") for size in sizes} - found.keys()
    assert absent == ({"prefill_attention_128"} if target[0] == 75 else set())
    assert "lean_attention_128" in found
    assert {name: spilt for name, spilt in found.items() if spilt} == {}


@pytest.mark.parametrize(
    "target", [(75, "f16"), (80, "f16"), (90, "bf16"), (100, "bf16")], ids="sm_{0[0]}-{0[1]}".format
)
def test_each_format_of_weights_compiles_without_spills(target):
    found = compile_kernels((KERNELS / "quantized.cu").read_text(), *target)
    formats = [f"int{bits}_{group}" for bits in (4, 8) for group in (32, 64, 128)]
    assert found.keys() >= {f"thin_product_{name}_{rows}" for name in formats for rows in (8, 16, 32)}
    assert found.keys() >= {f"unpack_{codes}" for codes in ("int4", "int8", "fp8")}
    assert {name: spilt for name, spilt in found.items() if spilt} == {}


@pytest.mark.parametrize("target", [(75, "f16"), (90, "bf16"), (100, "bf16")], ids="sm_{0[0]}-{0[1]}".format)
@pytest.mark.parametrize("source", LAYERS)
def test_experts_delta_nets_and_images_compile_without_spills(source, target):
    found = compile_kernels((KERNELS / source).read_text(), *target)
    assert found.keys() >= LAYERS[source]
    assert {name: spilt for name, spilt in found.items() if spilt} == {}


def test_a_spill_would_be_seen():
    assert compile_kernels(SPILLING_KERNEL, 80, "f16")["spilling"] > 0


def test_inline_ptx_is_only_in_the_primitives():
    """Anywhere else it would have no twin."""
    assert [path.name for path in KERNELS.iterdir() if re.search(r"\basm\b", path.read_text())] == ["primitives.cuh"]


def test_fragment_layouts_are_those_of_cute():
    program = build_folder() / "layouts"
    build(program)
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    differences = {name: int(count) for name, count in (line.split(": ") for line in lines)}
    assert differences.pop("mixed-up mma") > 0
    assert differences.pop("mixed-up ldmatrix") > 0
    assert list(differences.values()) == [0] * 6, differences
