"""However a config is damaged, the result is finite ropes or a `RopeError`."""

import copy
import json
import random

import numpy as np
import pytest

import ropewalk as rw
from ropewalk.readers import read
from ropewalk.readers.config.differences import OPTIONAL_KEYS
from ropewalk.readers.config.layers import LAYER_KEYS
from ropewalk.readers.config.schemes import KNOWN_KEYS
from ropewalk.readers.families import table

L0 = "original_max_position_embeddings"
DICTS = [
    {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [2, 3, 3]},
    {"type": "linear", "factor": 4},
    {"type": "dynamic", "factor": 4},
    {"type": "dynamic", "alpha": 100},
    {"type": "yarn", "factor": 4, L0: 512, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1},
    {"type": "llama3", "factor": 8, L0: 512},
    {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8, L0: 512},
    {"type": "proportional", "partial_rotary_factor": 0.5},
    {"full_attention": {"rope_type": "yarn", "factor": 2}, "sliding_attention": {"rope_theta": 100}},
]
NUMBERS = [None, 0, 1, 2, 4.0, 16, 0.5, 1e-300, 1e300, 2**62]
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 16, 0.5, 4.0, 1e-320, 1e308, 2**62, 10**400, float("nan"), float("inf")),
    *("", "yarn", "LLG", "full_attention", "\x1b[0m", "\ud800", [], {}, [None] * 4, [0, 1, 0, 1], [[]] * 4, [2, 3, 3]),
    *(["full_attention", "sliding_attention"] * 2, ["mlp"] * 4, [1e308] * 8, {"0": {"head_dim": 8}}, {"1": []}, *DICTS),
]
FAMILIES = table().families
OUTER = sorted(
    {*OPTIONAL_KEYS, *LAYER_KEYS, "model_type", "num_hidden_layers", "layer_types", "rope_parameters", "text_config"}
    | {"per_layer_config", "partial_rotary_factors", "yarn_only_types", "global_head_dim", "use_mla", "auto_map"}
)


def damaged(rng):
    family = FAMILIES[rng.choice(sorted(FAMILIES))]
    config = {"model_type": family.name, "head_dim": 16, "qk_rope_head_dim": 16, "num_hidden_layers": 4}
    config[rng.choice(["rope_scaling", "rope_parameters"])] = inner = copy.deepcopy(rng.choice(DICTS))
    own = [*family.defaults, *family.rotates_if, family.kinds_from.get("key"), family.pattern.get("period")]
    for _ in range(rng.randint(1, 2)):
        target, names = rng.choice([(config, OUTER), (config, own), (inner, sorted(KNOWN_KEYS)), (inner, list(inner))])
        # Half of the values are plausible numbers, which get further into the reader than a wrong type does.
        target[rng.choice(names) or "model_type"] = copy.deepcopy(rng.choice(rng.choice([VALUES, NUMBERS])))
    return config if rng.random() < 0.8 else {"model_type": rng.choice(sorted(table().wrappers)), "text_config": config}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_damaged_configs(seed):
    rng, results = random.Random(seed), 0
    for _ in range(1000):
        config = damaged(rng)
        try:
            reading = read(config, pairing=rng.choice([None, "half"]))
        except rw.RopeError as error:
            assert str(error).isprintable(), config
            continue
        results += 1
        for rope in set(reading.layers) - {None}:
            for fixed in (rope.at_length(1), rope.at_length(10**6)):
                assert np.isfinite([*fixed.inv_freq, fixed.amplitude, fixed.softmax_scale_factor]).all(), config
    assert 200 < results < 900  # both outcomes are exercised


def test_damaged_bytes(tmp_path):
    rng, path = random.Random(0), tmp_path / "config.json"
    clean = json.dumps({"model_type": "llama", "head_dim": 16, "rope_scaling": DICTS[4]}).encode()
    refused = 0
    for _ in range(500):
        data = bytearray(clean)
        start = rng.randrange(len(data))
        data[start : start + rng.randint(0, 3)] = rng.choices(b'\x00\xff\xfe{}[]",:e9-. ', k=rng.randint(0, 3))
        path.write_bytes(data)
        try:
            assert np.isfinite(rw.load(path).inv_freq).all()
        except rw.RopeError:
            refused += 1
    assert 250 < refused < 500
