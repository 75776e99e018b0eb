import runpy
from pathlib import Path

import pytest


@pytest.mark.download
def test_continuous_batching_gives_the_tokens_of_transformers(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/continuous_batching.py"), run_name="__main__")
    assert capsys.readouterr().out.count("same as transformers") == 3
