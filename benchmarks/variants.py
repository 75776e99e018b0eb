"""Every variant of the call beside the plain one, then training, scaling up, and the small operations.

python benchmarks/variants.py
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from os import environ
from pathlib import Path

import numpy as np
import peers
import torch
from timing import HEADS, TOKENS, race, show

import ropewalk as rw


def variants(dtype, tokens):
    """{name: (call, bytes of input)}. Each writes to `out`, so that the allocator is not what is timed."""
    positions = torch.arange(tokens)
    grid = torch.stack([positions, positions // 7, positions % 7])[:, None]

    def case(rope=None, layout="bshd", heads=(28, 4), view=lambda x: x, dtype=dtype, **where):
        rope = rope or rw.Rope(128)
        arrays = [view(torch.randn(1, tokens, n, rope.head_dim).to(dtype)) for n in heads]
        out = [np.empty_like(x) if isinstance(x, np.ndarray) else torch.empty_like(x) for x in arrays]
        return partial(rope, *arrays, layout=layout, out=out, **(where or {"positions": positions})), sum(
            x.nbytes for x in arrays
        )

    def member(name, **arguments):
        k = torch.randn(1, tokens, 32, 128).to(dtype)
        return partial(getattr(rw.Rope(128), name), k, layout="bshd", out=torch.empty_like(k), **arguments), k.nbytes

    return {
        "plain": case(),
        "interleaved": case(rw.Rope(128, pairing="interleaved")),
        **{f"head size {size}": case(rw.Rope(size), heads=(3584 // size, 512 // size)) for size in (64, 80, 96, 256)},
        "first 32 of 128": case(rw.Rope(128, rotary_dim=32)),
        "first 20 of 80": case(rw.Rope(80, rotary_dim=20), heads=(44, 7)),
        "last 64 of 192, interleaved": case(rw.Rope(192, rotary_start=128, pairing="interleaved"), heads=(20, 1)),
        "29 + 3 heads": case(heads=(29, 3)),
        "bhsd": case(layout="bhsd", view=lambda x: x.transpose(1, 2).contiguous()),
        "bhsd, transposed": case(layout="bhsd", view=lambda x: x.transpose(1, 2)),
        "sbhd": case(layout="sbhd", view=lambda x: x.transpose(0, 1)),
        "thd": case(layout="thd", view=lambda x: x[0]),
        "td": case(layout="td", view=lambda x: x[0].flatten(1)),
        "bsd": case(layout="bsd", view=lambda x: x.flatten(2)),
        "sliced": case(view=lambda x: torch.cat([x, x[:, :, :4]], 2)[:, :, :-4]),
        "one token per row": case(view=lambda x: x.transpose(0, 1), offset=positions),
        "offset": case(offset=17),
        "scale": case(positions=positions, scale=0.5),
        "M-RoPE": case(rw.Rope(128, axes=rw.mrope([24, 20, 20], interleaved=True)), positions=grid),
        "axial": case(rw.Rope(128, axes=rw.axial([16, 56, 56]), pairing="interleaved"), positions=grid),
        "float positions": case(positions=positions / 3),
        "shift": member("shift", by=5),
        "convert": member("convert", to=rw.Rope(128, 5e5), positions=positions),
    } | (
        {"float16": case(dtype=torch.float16)}
        if dtype == torch.bfloat16
        else {"NumPy": case(view=torch.Tensor.numpy, positions=positions.numpy())}
    )


def relative_cost():
    rows = {}
    for dtype, tokens in itertools.product(("float32", "bfloat16"), (3, 300, 3000)):
        cases = variants(getattr(torch, dtype), tokens)
        times = race({name: call for name, (call, _) in cases.items()}, rounds=3, seconds=0.02)
        for name, (_, size) in cases.items():
            rows.setdefault(name, {})[f"{dtype}, {tokens}"] = times[name] / size / (times["plain"] / cases["plain"][1])
    show("Time per byte, relative to the plain call, by dtype and tokens", rows)


def training():
    def step(forward, inputs, grads):
        return lambda: torch.autograd.grad(forward(), inputs, grads)

    rows, rope = {}, rw.Rope(128)
    for dtype, tokens in itertools.product(("float32", "bfloat16"), TOKENS):
        inputs = [torch.randn(1, tokens, n, 128, dtype=getattr(torch, dtype), requires_grad=True) for n in HEADS]
        positions, grads = torch.arange(tokens), [torch.randn_like(x) for x in inputs]
        forwards = {
            "ropewalk": partial(rope, *inputs, positions=positions, layout="bshd"),
            "transformers": peers.transformers(rope, *inputs, positions),
        }
        row = race({name: step(forward, inputs, grads) for name, forward in forwards.items()}, rounds=3)
        rows[f"{dtype}, {tokens}"] = row | {"vs transformers": row["transformers"] / row["ropewalk"]}
    show("Forward plus backward, in microseconds", rows)


def scaling_up():
    rows, rope = {}, rw.Rope(128)
    rope(*torch.ones(2, 512, 8, 128), layout="thd")
    for tokens in (8192, 81920):
        arrays = [torch.ones(tokens, heads, 128) for heads in HEADS]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        taken = race({"": partial(rope, *arrays, layout="thd", out=arrays)}, rounds=3)[""]
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        rows[f"{tokens} tokens"] = {"nanoseconds per token": taken / tokens * 1e3, "growth of peak memory, KiB": grown}
    show("Float32 in place", rows)


def small_operations():
    rope, dynamic = rw.Rope(128, 1e6, rw.YaRN(4, 32768)), rw.Rope(128, scaling=rw.DynamicYaRN(2048))
    config = {"model_type": "qwen3", "head_dim": 128, "num_hidden_layers": 36, "rope_parameters": rope.to_config()}
    lengths, x, one, many = itertools.count(4096), torch.randn(1, 32, 128), torch.arange(1), torch.arange(8192)
    sizes, long = itertools.cycle(range(1, 4000)), torch.randn(4000, 1, 128)[:, :, :2]
    bounds = torch.arange(0, 8193, 256)
    times = race(
        {
            "building a Rope": lambda: rw.Rope(128, 1e6, rw.YaRN(4, 32768)),
            "at_length of a new length, and a call": lambda: dynamic.at_length(next(lengths))(x, layout="thd"),
            "a call with a new shape": lambda narrow=rw.Rope(2): narrow(long[: next(sizes)], layout="thd"),  # noqa: B008
            "cos_sin, 1 position": lambda: rope.cos_sin(one),
            "cos_sin, 8192 positions": lambda: rope.cos_sin(many),
            "angles, 8192 positions": lambda: rope.angles(many),
            "packed_positions, 8192 tokens": lambda: rw.packed_positions(bounds),
            "load of a dict": lambda: rw.load(config),
        }
    )
    show("Microseconds", {name: {"time": value} for name, value in times.items()})


def start_up():
    def seconds(setup, timed, cache):
        script = f"import time; {setup}; start = time.perf_counter(); {timed}; print(time.perf_counter() - start)"
        return float(subprocess.check_output([sys.executable, "-c", script], env=environ | {"NUMBA_CACHE_DIR": cache}))

    def inspect(config):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ropewalk", "inspect", config], check=True, capture_output=True)
        return time.perf_counter() - start

    setup = "import torch, ropewalk; x = torch.ones(4, 8, 128)"
    call = "ropewalk.Rope(128)(x, layout='thd')"
    samples = {"import ropewalk": [], "first call, cold": [], "first call, cached": [], "ropewalk inspect": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            config = Path(cache, "config.json")
            config.write_text('{"model_type": "llama", "head_dim": 128, "num_hidden_layers": 32}')
            found = (
                seconds("pass", "import ropewalk", cache),
                *(seconds(setup, call, cache) for _ in "12"),
                inspect(config),
            )
        for values, value in zip(samples.values(), found, strict=True):
            values.append(value)
    show("Seconds in a new process", {name: {"time": float(np.median(values))} for name, values in samples.items()})


if __name__ == "__main__":
    # Peak memory first, before anything else raises it.
    for part in (scaling_up, relative_cost, training, small_operations, start_up):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
