"""Compile the Triton kernels for a real GPU on a machine without one, and read the result.

python benchmarks/gpu_code.py [--json]
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from timing import show
from triton.backends.compiler import GPUTarget

import ropewalk as rw
from ropewalk.engines import launches
from ropewalk.engines.gpu import attention_launch, decode, kernel, prompt
from ropewalk.engines.gpu.launch import prepare
from ropewalk.frameworks.torch import kernels

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compile_call(target, call):
    """The kernels that `call()` would launch, built by Triton's own JIT from the real launch arguments."""
    driver = mock.Mock(get_current_device=lambda: target, get_current_target=lambda: TARGETS[target])
    built = []

    class Compiling:
        def __init__(self, function):
            self.function = function

        def __getitem__(self, grid):
            return lambda *args, **options: built.append(self.function.warmup(*args, grid=grid, **options))

    attention_launch._decoders.cache_clear()
    attention_launch._prompter.cache_clear()
    with (
        mock.patch("triton.runtime.jit.driver", mock.Mock(active=driver)),
        mock.patch.object(kernel, "rotate", Compiling(kernel.rotate)),
        mock.patch.multiple(decode, attend=Compiling(decode.attend), merge=Compiling(decode.merge)),
        mock.patch("ropewalk.attention.torch.gpu_kernels", lambda device: attention_launch),
        mock.patch.object(prompt, "attend", Compiling(prompt.attend)),
        mock.patch.object(kernels, "engine_for", prepare),
        mock.patch.object(kernels, "recent", {}),
        mock.patch.object(launches, "cache", {}),
        mock.patch.object(torch.version, "hip", "6" if target == "gfx942" else None),
    ):
        call()
    return built


def cuobjdump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.run([tool, flag, file.name], capture_output=True, text=True, check=True).stdout


def report(target, call):
    """Counts over the machine code. Wide accesses are 128 bits."""
    built = compile_call(target, call)
    if target == "gfx942":
        code = built[0].asm["amdgcn"]
        opcodes = re.findall(r"^\t([a-z]\w+)", code, re.MULTILINE)
        registers, spilled = (
            int(re.search(rf"\.{name}:\s+(\d+)", code)[1]) for name in ("vgpr_count", "private_segment_fixed_size")
        )
        load, store, wide, double = "(global|buffer)_load", "(global|buffer)_store", "dwordx4", "v_.*_f64"
    else:
        opcodes = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@!?U?P\d\s+)?(?!NOP)([A-Z][\w.]*)", cuobjdump(built[0], "-sass"))
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(built[0], "-res-usage")).groups())
        load, store, wide, double = "LDG", "STG", "128", r"DADD|DMUL|DFMA|.*\.F64"

    def count(pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)

    return {
        "launches": len(built),
        "instructions": len(opcodes),
        "registers": registers,
        "spilled": spilled,
        "float64": count(double),
        "wide loads": count(f"{load}.*{wide}"),
        "wide stores": count(f"{store}.*{wide}"),
        "narrow stores": count(f"{store}(?!.*{wide})"),
    }


def plain(tokens, head_dim=128, dtype=torch.bfloat16, **options):
    q, k = (torch.empty(1, tokens, heads, head_dim, dtype=dtype) for heads in (32, 8))
    return lambda: rw.Rope(head_dim, **options)(q, k, positions=torch.arange(tokens), layout="bshd")


def fused(tokens, cache_dtype=torch.bfloat16, **options):
    q, k, v = torch.empty(tokens, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], dim=1)
    weight, index = torch.empty(128, dtype=torch.bfloat16), torch.arange(tokens)
    cache = tuple(torch.empty(2, 1024, 16, 8, 128, dtype=cache_dtype))
    return lambda: rw.attention_inputs(
        rw.Rope(128, **options),
        q,
        k,
        v,
        positions=index,
        layout="thd",
        q_norm=weight,
        k_norm=weight,
        cache=cache,
        slots=index,
    )


def batched(tokens):
    q, index = torch.empty(tokens, 32, 128, dtype=torch.float16), torch.arange(tokens)
    batch = rw.RopeBatch([rw.Rope(128, base, axes=rw.mrope([16, 24, 24])) for base in (1e4, 1e6)])
    return lambda: batch(q, q, positions=index.expand(3, -1), which=index, layout="thd")


def attention(queries):
    q, k = (torch.empty(1, heads, tokens, 128, dtype=torch.bfloat16) for heads, tokens in ((32, queries), (8, 4096)))
    return lambda: rw.attend(rw.Rope(128), q, k, k, rw.NearFar(1024), layout="bhsd")


def main():
    everywhere = {
        "4 tokens": plain(4),
        "8192 tokens": plain(8192),
        "interleaved": plain(8192, pairing="interleaved"),
        "fused": fused(8192),
    }
    on_sm_90 = {
        "float32": plain(8192, dtype=torch.float32),
        "float64": plain(8192, dtype=torch.float64),
        "head size 80": plain(8192, 80),
        "64 of 256 channels": plain(8192, 256, rotary_dim=64),
        "RopeBatch, M-RoPE": batched(8192),
        "fused, 4 tokens": fused(4),
        "fused, float8": fused(8192, torch.float8_e4m3fn),
    }
    cases = {target: everywhere | (on_sm_90 if target == "sm_90" else {}) for target in TARGETS}
    cases["sm_90"] |= {"attend, one query": attention(1), "attend, a prompt": attention(4096)}
    reports = {target: {name: report(target, call) for name, call in cases[target].items()} for target in TARGETS}
    if "--json" in sys.argv:
        print(json.dumps(reports))
        return
    for target, rows in reports.items():
        show(target, rows)


if __name__ == "__main__":
    main()
