"""What release 0.1.0 pickled opens whole."""

import pickle
from pathlib import Path

import backends
import numpy as np
from stored import values


def test_values_and_modules():
    schemes, ropes, batch, modules = pickle.loads((Path(__file__).parent / "format1.pickle").read_bytes())
    assert (schemes, ropes, batch) == (values.SCHEMES, values.ROPES, values.BATCH)
    for stored, built in zip(ropes, values.ROPES, strict=True):
        np.testing.assert_array_equal(stored.at_length(100).inv_freq, built.at_length(100).inv_freq)
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 8))
    assert modules.keys() == values.MODULES.keys()
    for name, module in modules.items():
        backend = backends.Backend(name)
        np.testing.assert_allclose(
            backend.get(module(backend.put(x, "float32"))), ropes[2](x, layout="bshd"), atol=1e-5
        )
