"""The plain call on the CPU beside its peers: q and k, by default 32 + 8 heads, through the public call.

python benchmarks/rotation.py [--head-dim 128] [--ggml LLAMA_CPP_LIB_FOLDER] [--chart FILE]
"""

import argparse
import itertools

import peers
import torch
from timing import HEADS, TOKENS, race, show

import ropewalk as rw


def measure(dtype, tokens, head_counts, head_dim, ggml_folder):
    torch.compiler.reset()
    rope, positions = rw.Rope(head_dim, 5e5), torch.arange(tokens)
    q, k = (torch.randn(1, tokens, heads, head_dim).to(dtype) for heads in head_counts)
    out, own = (q.clone(), k.clone()), (q.clone(), k.clone())
    rivals = {
        "transformers": peers.transformers(rope, q, k, positions),
        "torch.compile": peers.compiled(rope, q, k, positions),
        "torch.compile/transformers": peers.transformers(rope, q, k, positions, peers.compile_static),
    }
    if dtype == torch.float32:  # neither has bfloat16 on the CPU
        rivals["ONNX Runtime"] = peers.onnx_runtime(rope, q, k, positions, "")
        rivals["ONNX Runtime/contrib"] = peers.onnx_runtime(rope, q, k, positions, "com.microsoft")
    ours = {
        "ropewalk": lambda: rope(q, k, positions=positions, layout="bshd"),
        "out=": lambda: rope(q, k, positions=positions, layout="bshd", out=out),
        "in place": lambda: rope(*own, positions=positions, layout="bshd", out=own),
    }
    for rival in rivals.values():
        torch.testing.assert_close(rival(), ours["ropewalk"](), rtol=0, atol=0.07 if dtype.itemsize == 2 else 1e-5)
    if ggml_folder and dtype == torch.float32:
        import ggml

        settings = ggml.Settings(head_dim, neox=True, freq_base=5e5)
        rivals["ggml"] = ggml.prepare(
            ggml_folder, [q.numpy(), k.numpy()], positions.numpy(), settings, threads=torch.get_num_threads()
        )

    row = {}
    contestants = ours | rivals | {"copy": lambda: (out[0].copy_(q), out[1].copy_(k))}
    # ONNX Runtime's threads spin for longer than OpenMP's.
    for name, time in race(contestants, pause=0.05 if "ONNX Runtime" in rivals else 0.01).items():
        peer = name.partition("/")[0]
        row[peer] = min(time, row.get(peer, time))
    fastest = min(("transformers", "torch.compile", "ONNX Runtime"), key=lambda name: row.get(name, float("inf")))
    return row | {
        "GB/s in place": 2 * (q.nbytes + k.nbytes) / row["in place"] / 1e3,
        "in place / copy": row["in place"] / row["copy"],
        "vs transformers": row["transformers"] / row["ropewalk"],
        # ONNX Runtime reuses its buffers, so it races `out=`.
        "vs fastest": row[fastest] / row["out=" if fastest == "ONNX Runtime" else "ropewalk"],
    }


def chart(rows, path):
    import matplotlib.pyplot as plt

    series = {"torch.compile": "#9aa5b1", "ONNX Runtime": "#52606d", "ropewalk": "#e8893c", "out=": "#b4490f"}
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    for panel, dtype in zip(panels, ("float32", "bfloat16"), strict=True):
        cases = [rows[f"{dtype}, {tokens}"] for tokens in TOKENS]
        names = [name for name in series if name in cases[0]]
        for index, name in enumerate(names):
            places = [place + 0.21 * (index - (len(names) - 1) / 2) for place in range(len(cases))]
            speeds = [case["transformers"] / case[name] for case in cases]
            bars = panel.bar(places, speeds, 0.2, color=series[name], label=name.replace("out=", "ropewalk, out="))
            panel.bar_label(bars, [f"{speed:.{speed < 9.95:d}f}" for speed in speeds], fontsize=7.5, padding=1)
        panel.set(title=dtype, xlabel="tokens", xticks=range(len(TOKENS)), xticklabels=TOKENS)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("times faster than transformers")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--ggml", help="the folder with llama.cpp's libraries, to time ggml_rope_ext too")
    parser.add_argument("--chart", help="write a chart to this file")
    arguments = parser.parse_args()
    # With 700 tokens in float32, the input and output together just about fill a last-level cache.
    shapes = {**{str(tokens): (tokens, HEADS) for tokens in TOKENS}, "700, 28 + 4 heads": (700, (28, 4))}
    rows = {
        f"{dtype}, {name}": measure(getattr(torch, dtype), *shapes[name], arguments.head_dim, arguments.ggml)
        for dtype, name in itertools.product(("float32", "bfloat16"), shapes)
    }
    show(f"Microseconds by dtype and tokens: heads of {arguments.head_dim}, {torch.get_num_threads()} threads", rows)
    if arguments.chart:
        chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
