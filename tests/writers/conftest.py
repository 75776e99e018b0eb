import shlex
import sys
from types import SimpleNamespace

import pytest

from ropewalk.cli import main


@pytest.fixture
def extend(monkeypatch, capsys):
    """Run `ropewalk extend`. The result's `options` are the printed arguments, by engine."""

    def run(source, length, *arguments, status=0):
        command = ["ropewalk", "extend", source, "--length", length, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        lines = (shlex.split(line) for line in out.splitlines() if line.startswith(("vLLM: ", "llama.cpp: ")))
        return SimpleNamespace(out=out, err=err, options={engine[:-1]: words for engine, *words in lines})

    return run


@pytest.fixture
def snapshot(tmp_path):
    """Everything under `tmp_path`, to show that a command changed nothing."""
    return lambda: {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
