"""The record of an extension: what is written is read back, and anything else is a clear error."""

import json
import random
from dataclasses import dataclass

import pytest

import ropewalk as rw
from ropewalk.methods import METHODS
from ropewalk.writers.record import Record

LLAMA = {"model_type": "llama", "head_dim": 8, "num_hidden_layers": 2, "max_position_embeddings": 32}
MROPE = LLAMA | {"model_type": "qwen2_vl_text", "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
GEMMA = LLAMA | {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window": 8}


@rw.register("recorded_slowdown")
@dataclass(frozen=True)
class Slowdown(rw.Scaling):
    factors: tuple[float, ...]

    def stretch(self, ladder):
        return ladder.inv_freq / self.factors, 1.0


SCHEMES = [
    rw.YaRN(4, ramp=(1, 2), amplitude=1.1),
    rw.DynamicYaRN(32, beta_slow=2),
    rw.LongRoPE([1] * 4, [1, 2, 3, 4.1], 32, 128),
    Slowdown((1.0, 2.0, 3.0, 4.0)),
]


@pytest.mark.parametrize("scaling", [*METHODS, *SCHEMES], ids=str)
@pytest.mark.parametrize("config", [LLAMA, MROPE, GEMMA], ids=lambda config: config["model_type"])
def test_a_record_is_read_back(tmp_path, config, scaling):
    record = Record.of(config, 128, scaling)
    assert Record.read(tmp_path) is None
    path = record.write(tmp_path)
    assert Record.read(tmp_path) == Record.read(path) == record
    assert list(tmp_path.iterdir()) == [tmp_path / "ropewalk.json"]
    record.check(config)


def test_it_fits_the_same_model_spelled_otherwise():
    record = Record.of(LLAMA, 128, "stepwise")
    record.check(LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}})
    record.check({"model_type": "llava", "text_config": LLAMA})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mistral"}, "model type 'llama', not 'mistral'"),
        ({"max_position_embeddings": 64}, "trained to 32 tokens, not 64"),
        ({"num_hidden_layers": 3}, "2 layers, not 3"),
        ({"rope_theta": 5e5}, "base=500000"),
        ({"head_dim": 16}, "head_dim=16"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "DynamicNTK"),
    ],
)
def test_another_model_does_not_fit(change, cause):
    with pytest.raises(rw.RopeError, match=f"does not fit.*{cause}"):
        Record.of(LLAMA, 128, "stepwise").check(LLAMA | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2, "new": 1}, "version 2.*upgrade"),
        ({"version": "1"}, "damaged.*version"),
        ({"length": 0}, "damaged.*length"),
        ({"window": 4}, "damaged.*'window' is unknown"),
        ({"model": {}}, "damaged.*missing"),
        ({"scaling": "yarm"}, "damaged.*unknown method"),
        ({"scaling": {"class": "Path", "fields": {}}}, "damaged.*'Path' is unknown"),
        ({"scaling": {"class": "YaRN", "fields": {"factor": 2, "original_length": 32}}}, "damaged.*missing"),
        ({"scaling": {"registered": "absent", "fields": {}}}, "^ropewalk.json uses the scheme 'absent'.*register"),
    ],
)
def test_a_bad_record_names_the_cause(tmp_path, change, cause):
    path = Record.of(LLAMA, 128, "stepwise").write(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(rw.RopeError, match=cause):
        Record.read(tmp_path)


def test_any_damage_is_a_rope_error_or_a_record(tmp_path):
    text, chance, refused = Record.of(MROPE, 128, SCHEMES[0]).to_json(), random.Random(0), 0
    for _ in range(300):
        content = node = json.loads(text)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or chance.random() < 0.2:
                break
            node = node[key]
        node[key] = chance.choice([None, -1, 7, 1e400, "x", [], [[]], {}, {"registered": 1, "fields": 1}, True])
        (tmp_path / "ropewalk.json").write_text(json.dumps(content))
        try:
            Record.read(tmp_path).check(MROPE)
        except rw.RopeError:
            refused += 1
    assert refused > 250


def test_an_unregistered_scheme_is_refused():
    class Own(rw.Linear):
        pass

    with pytest.raises(rw.RopeError, match=r"Own cannot be recorded.*register"):
        Record.of(LLAMA, 128, Own(2))
