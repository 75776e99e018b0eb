"""The Triton kernel compiled for real GPUs, which needs none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def reports():
    # In a process of its own, as this one may have Triton's interpreter switched on.
    script = Path(__file__).parents[3] / "benchmarks/gpu_code.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, "--json"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_one_launch_with_wide_accesses_and_no_spills(reports, target):
    rotations = {case: report for case, report in reports[target].items() if not case.startswith("attend")}
    assert len(rotations) >= 4
    for case, report in rotations.items():
        assert report["launches"] == 1, case
        assert report["spilled"] == 0, case
        assert (report["float64"] > 0) == ("float64" in case), case
        assert report["wide loads"] >= 2, case
        assert report["wide stores"] >= 2, case
        assert report["narrow stores"] == 0 or "float8" in case, case


@pytest.mark.parametrize(("case", "launches"), [("attend, one query", 2), ("attend, a prompt", 1)])
def test_attention_reads_the_cache_with_wide_loads_and_no_float64(reports, case, launches):
    report = reports["sm_90"][case]
    assert (report["launches"], report["float64"]) == (launches, 0)
    assert report["wide loads"] >= 8
