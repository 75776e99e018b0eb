"""The CPU engine in the processes that users really run: threads, forks, old CPUs and broken caches."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import backends
import numpy as np
import pytest
import reference
import torch

import ropewalk as rw
from ropewalk.engines.cpu import compiler, formats, launch, threads

ROPE = rw.Rope(128)
FIRST_CALL = """
import numpy as np, ropewalk as rw
y = rw.Rope(2)(np.array([[[1, 0]]], np.float32), offset=1, layout="thd")
assert np.allclose(y, [np.cos(1), np.sin(1)]), y
"""


def run(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_thread_count_is_obeyed_and_changes_nothing(torch_threads, count):
    x = torch.randn(3, 201, 16, 128, generator=torch.Generator().manual_seed(0))
    torch_threads(count)
    with mock.patch.object(threads, "run_parallel", wraps=threads.run_parallel) as run_parallel:
        from_numpy = ROPE(x.numpy(), offset=5, layout="bshd")
    assert [call.args[2] for call in run_parallel.call_args_list] == [count]
    assert torch.equal(ROPE(x, offset=5, layout="bshd"), torch.from_numpy(from_numpy))
    assert torch.get_num_threads() == count
    reference.assert_close(from_numpy, reference.rotate(ROPE, x.numpy(), 5 + np.arange(201)), "float32")


@pytest.mark.skipif(sys.platform != "linux", reason="only there")
def test_tensors_use_the_threads_of_pytorch():
    assert threads.openmp_entry() is not None


def test_many_python_threads(torch_threads):
    torch_threads(2)
    x = torch.randn(300, 16, 128)
    expected = [ROPE(x, offset=offset, layout="thd") for offset in range(4)]

    def agrees(index):
        array = x if index % 3 else x.numpy()
        return np.array_equal(
            ROPE(array[: 300 - index], offset=index % 4, layout="thd"), expected[index % 4][: 300 - index]
        )

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(agrees, range(120)))


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("interrupts", [1, 3])
def test_no_thread_writes_after_an_interrupted_call_has_raised(interrupts):
    main, started, writes = threading.get_ident(), threading.Event(), []

    def drive(call):
        if threading.get_ident() == main:
            started.wait()
            return
        started.set()
        for _ in range(interrupts):
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGUSR1)
        time.sleep(0.1)
        writes.append(call)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run_parallel(drive, b"call", 2, None)
        assert writes == [b"call"]
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_repeated_interrupts_of_a_large_call():
    script = """
import signal, time, numpy as np, ropewalk as rw
rope, x = rw.Rope(128), np.ones((4096, 32, 128), np.float32)
out = rope(x, layout="thd")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(16):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0002 + attempt * 0.0004)
        while True:
            rope(x, layout="thd", out=out if attempt % 2 else None)
    except KeyboardInterrupt:
        out[:, 0, 0] = 7
        time.sleep(0.02)
        assert (out[:, 0, 0] == 7).all()
"""
    run("-c", script, NUMBA_NUM_THREADS="2")


def test_an_interrupt_at_any_point_leaves_the_pool_usable():
    script = """
import itertools, sys, threading
from ropewalk.engines.cpu.threads import run_parallel

def interrupt(frame, event, argument):
    if event in ("call", "c_return") and next(events) == point:  # where Python looks for signals
        raise KeyboardInterrupt

for point in range(80):
    events = itertools.count()
    try:
        sys.setprofile(interrupt)
        run_parallel(lambda call: None, b"", 2, None)
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    both = threading.Barrier(2, timeout=20)
    run_parallel(lambda call: both.wait(), b"", 2, None)
"""
    run("-c", script)


class Rotating(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return 4

    def __getitem__(self, index):
        torch.set_num_threads(2)
        rotated = ROPE(self.x, offset=index, layout="thd")[-1, 0].tolist()
        torch.set_num_threads(1)
        return rotated


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers(torch_threads):
    torch_threads(2)
    data = Rotating(torch.randn(512, 16, 128))
    ROPE(data.x.numpy(), layout="thd")  # both thread pools are now running
    expected = [data[index] for index in range(4)]
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert list(loader) == expected


def test_past_two_to_the_31_elements(tmp_path):
    """Sparse files stand in for 524289 tokens of 32 heads, of which three are rotated."""
    tokens = np.memmap(tmp_path / "tokens", np.float16, "w+", shape=(524289, 32, 128))[::262144]
    tokens[:] = np.random.default_rng(0).standard_normal(tokens.shape)
    alone = ROPE(np.array(tokens[-1:]), offset=524288, layout="thd")
    ROPE(tokens, positions=[0, 262144, 524288], layout="thd", out=tokens)
    np.testing.assert_array_equal(tokens[-1:], alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("start", "width", "skew"), [(0, 128, 0), (64, 64, 0), (0, 128, 1), (2, 100, 0)])
def test_streaming_stores_only_where_aligned(dtype, start, width, skew):
    rope, x = rw.Rope(128, rotary_dim=width, rotary_start=start), torch.randn(200, 8, 128).to(dtype)
    out = torch.full((x.numel() + skew,), torch.nan, dtype=dtype)[skew:].view_as(x)
    with (
        mock.patch.object(launch, "STREAMING_BYTES", 0),
        mock.patch.object(launch, "_describe", wraps=launch._describe) as describe,
        backends.no_launches(),
    ):
        rope(x, offset=9, layout="thd", out=out)
    assert describe.call_args.kwargs["streaming"] == (not skew and width != 100)
    assert torch.equal(out, rope(x, offset=9, layout="thd"))


def test_extra_memory_is_the_output_alone():
    x = np.ones((128, 4, 4096, 2), np.float32).T[::-1]
    ROPE(x, layout="bshd")
    tracemalloc.start()
    ROPE(x, layout="bshd")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < x.nbytes + 20_000


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_like_pytorch(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1, 64)
    rope = rw.Rope(66, rotary_dim=2)
    for scale in (1.0, 1.5, 0.001, 37.3):
        found = rope(torch.nn.functional.pad(x, (2, 0)), layout="thd", scale=scale)[..., 2:]
        torch.testing.assert_close(found, (x.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_bfloat16_after_a_norm_keeps_subnormals_and_rounds_ties_to_even(pairing):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    rope, ones = rw.Rope(128, pairing=pairing), torch.ones(1, 2, 128, dtype=torch.bfloat16)
    for weights in values[values.float().abs() < 2.0**126].view(-1, 128):
        for scale in (1.5, 0.001):
            found = rw.attention_inputs(rope, ones, ones, layout="thd", q_norm=weights, eps=0, q_scale=scale)[0]
            assert torch.equal(found[0, 1], (weights.float() * scale).bfloat16())


@pytest.mark.parametrize(("megabytes", "streamed"), [(15, False), (16, True), (32, False)])
def test_a_new_output_is_streamed_from_16_to_32_megabytes(megabytes, streamed):
    """All three are large enough to be prefetched, and the parts that they are compared with are not."""
    x = torch.randn(64 * megabytes, 32, 128, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(launch, "_describe", wraps=launch._describe) as describe, backends.no_launches():
        found = ROPE(x, layout="thd")
    assert describe.call_args.kwargs["streaming"] == streamed
    assert torch.equal(found, torch.cat([ROPE(x[s : s + 64], offset=s, layout="thd") for s in range(0, len(x), 64)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_streamed_serving_call(dtype):
    q, k, v = torch.randn(40, 8, 128, generator=torch.Generator().manual_seed(0)).bfloat16().split([4, 2, 2], 1)
    results = []
    for least in (0, 1 << 40):
        cache = [torch.zeros(64, 2, 128, dtype=dtype) for _ in "kv"]
        with mock.patch.object(launch, "NEW_STREAMING_BYTES", least), backends.no_launches():
            found = rw.attention_inputs(ROPE, q, k, v, layout="thd", q_norm=q[0, 0], cache=cache, slots=range(9, 49))
        results.append([x.float() for x in (found[0], *cache)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_cpu_without_vector_extensions():
    tests = [f"{__file__}::test_every_16_bit_value_is_read_and_rounded_like_pytorch"]
    tests += [f"{Path(__file__).with_name('test_matrix.py')}::test_matrix[torch-{dtype}-{pairing}-bshd]" for dtype in
              ("float32", "float16", "bfloat16") for pairing in ("half", "interleaved")]  # fmt: skip
    assert "8 passed" in run("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [("x86_64-unknown-linux-gnu", "znver4", "+avx2,+f16c,+avx512bw"), ("aarch64-unknown-linux-gnu", "generic", "")],
)
def test_the_vector_code_for_other_cpus_gives_the_same_results(triple, cpu, features, monkeypatch):
    """LLVM runs any vector width here, so the block sizes and lane orders chosen for others can be checked."""
    compiler.driver()  # which other tests share, so it is compiled for this CPU
    target = formats.Target.of(mock.Mock(codegen=lambda: mock.Mock(magic_tuple=lambda: (triple, cpu, features))))
    monkeypatch.setattr(formats.Target, "of", lambda context: target)
    monkeypatch.setattr(compiler, "_SOURCES", compiler._SOURCES + cpu)  # for separate files in the cache on disk
    for name in ("fill_kernel", "rows_kernel"):
        monkeypatch.setattr(compiler, name, getattr(compiler, name).__wrapped__)
    for dtype, pairing in (("bfloat16", "half"), ("bfloat16", "interleaved"), ("float32", "interleaved")):
        rope, x = rw.Rope(130, rotary_dim=126, pairing=pairing), torch.randn(3, 2, 130).to(getattr(torch, dtype))
        exact = reference.rotate(rope, x.double().numpy(), np.arange(3) + 99)
        with backends.no_launches():
            reference.assert_close(rope(x, offset=99, layout="thd").double().numpy(), exact, dtype)


def test_the_compile_cache_is_used_and_survives_damage(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    assert run("-c", FIRST_CALL, **environment).count("data saved") == 3
    assert run("-c", FIRST_CALL, **environment).count("data loaded") == 3
    indexes, data = sorted(tmp_path.rglob("*.nbi")), sorted(tmp_path.rglob("*.nbc"))
    indexes[0].write_bytes(b"damaged")
    data[1].write_bytes(data[1].read_bytes()[:100])
    blob = bytearray(data[2].read_bytes())
    start = blob.index(b"\x7fELF") + 64 if sys.platform == "linux" else 500
    blob[start : start + 200] = bytes(200)
    data[2].write_bytes(blob)
    run("-c", FIRST_CALL, **environment)
    assert run("-c", FIRST_CALL, **environment).count("data loaded") == 3


def test_a_read_only_install(tmp_path):
    shutil.copytree(Path(rw.__file__).parent, tmp_path / "ropewalk", ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file in a folder's place does.
    blocked = tmp_path / "ropewalk/engines/cpu/__pycache__"
    blocked.touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert str(tmp_path) in run("-c", FIRST_CALL + "print(rw.__file__)", PYTHONPATH=str(tmp_path), **places)
