"""What format1.pickle holds. It was written by running this file under release 0.1.0."""

import pickle
import sys
from pathlib import Path

import ropewalk as rw
from ropewalk.nn import flax, mlx, torch

SCHEMES = [
    rw.Linear(2), rw.NTK(3), rw.YaRN(4, 64, beta_slow=2), rw.Llama3(8, 64), rw.Proportional(0.5),
    rw.Custom([1, 0.5, 0.25, 0]), rw.PerPair([1, 2, 3, 4], 1.5), rw.DynamicNTK(2, 64), rw.DynamicYaRN(64),
    rw.LongRoPE([1] * 4, [2] * 4, 64, 256),
]  # fmt: skip
ROPES = [
    *(rw.Rope(8, scaling=scheme) for scheme in SCHEMES),
    rw.Rope(16, 5e5, rotary_dim=8, rotary_start=4, pairing="interleaved", reverse=True, query_scaling=(0.1, 64)),
    rw.Rope(8, axes=rw.mrope([2, 1, 1]), softmax_scale_factor=1.5),
    rw.Rope(8, axes=rw.axial([4, 4])),
]
BATCH = rw.RopeBatch(ROPES[:3])
MODULES = {"torch": torch, "jax": flax, "mlx": mlx}

if __name__ == "__main__":
    modules = {name: module.RotaryEmbedding(ROPES[2], layout="bshd") for name, module in MODULES.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps((SCHEMES, ROPES, BATCH, modules)))
