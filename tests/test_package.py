"""The package as it is imported, typed, built and documented."""

import doctest
import importlib.util
import pkgutil
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ropewalk as rw

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
HEAVY = ("torch", "jax", "mlx", "numba", "llvmlite", "triton", "transformers", "gguf", "matplotlib", "huggingface_hub")


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_public_names():
    values = "Rope RopeBatch RopeError SinkCache NearFar Scaling Ladder"
    schemes = "Linear NTK YaRN Llama3 Proportional Custom PerPair PerAxis RIFLEx DynamicNTK DynamicYaRN LongRoPE"
    functions = (
        "attend attention_inputs axial check extend load load_layers mrope packed_positions patch permute_weights"
    )
    assert sorted(rw.__all__) == sorted(
        f"{values} {schemes} {functions} register restore rotate grid_positions mrope_positions from_pretrained".split()
    )
    assert all(getattr(rw, name).__doc__ for name in rw.__all__)


def test_importing_loads_no_framework_or_compiler():
    script = "import sys, ropewalk as rw; rw.load({'model_type': 'llama', 'head_dim': 8}).inv_freq; print(*sys.modules)"
    assert not set(HEAVY) & set(python("-c", script).split())


@pytest.mark.parametrize(
    ("extra", "statement"),
    [
        ("hf", "from ropewalk import *; print('imported'); extend(None, 9)"),
        ("torch", "import ropewalk.nn.torch"),
        ("jax", "import ropewalk.nn.flax"),
        ("mlx", "import ropewalk.nn.mlx"),
    ],
)
def test_a_missing_extra_is_named(extra, statement):
    script = f"import sys, ropewalk; sys.modules.update(dict.fromkeys({(*HEAVY, 'flax')})); {statement}"
    with pytest.raises(AssertionError, match=rf"(?s)^{'imported' * (extra == 'hf')}.*ropewalk\[{extra}\]"):
        python("-c", script)


def test_a_typed_program_gets_its_own_array_type_back(tmp_path):
    (tmp_path / "program.py").write_text("""
from typing import assert_type
import ropewalk as rw

class Tensor: ...

def use(rope: rw.Rope, batch: rw.RopeBatch, x: Tensor) -> None:
    assert_type(rope(x, layout="thd"), Tensor)
    assert_type(rope(x, x, layout="thd", out=(x, x))[1], Tensor)
    assert_type(rope.shift(rope.invert(x, layout="thd"), by=1, layout="thd"), Tensor)
    assert_type(batch(x, which=[0], layout="thd"), Tensor)
    assert_type(rw.attention_inputs(rope, x, x, x, layout="thd")[0], Tensor)
    assert_type(rw.permute_weights(x, rope, to="half"), Tensor)
    rope(x, layout="tdh")  # type: ignore[call-overload]
""")
    skipped = ",".join(f"{name}.*" for name in (*HEAVY, "flax"))
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\n[mypy-{skipped}]\nfollow_imports = skip\n")
    assert "Success" in python("-m", "mypy", "--follow-imports=silent", "program.py", cwd=tmp_path)


def test_the_wheel_holds_the_whole_package(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    source = ROOT / "src"
    files = {
        p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file() and "__pycache__" not in p.parts
    }
    assert files | {"ropewalk/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(rw.__path__, "ropewalk.")]
    sources = {name: Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8") for name in names}
    results = [doctest.testmod(importlib.import_module(name)) for name in names if ">>>" in sources[name]]
    assert sum(result.attempted for result in results) > 10
    assert not sum(result.failed for result in results)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def marked(page):
    downloads = re.search(r'"(EleutherAI|HuggingFaceTB)/', "".join(examples(page)))
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] if downloads else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES])
def test_the_manual(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#\s]+)[)#]", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in examples(page):
        exec(compile(block, page.name, "exec"), namespace)


def test_the_demo():
    rows = re.findall(r"^ +[\d,]+ +(\S+e\S+) +(\S+e\S+)$", python(ROOT / "examples/demo.py"), re.MULTILINE)
    assert len(rows) == 3
    assert all(float(ours) < 3e-6 < float(usual) for ours, usual in rows)
