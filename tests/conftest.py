import os
import sys

import backends
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Every framework and engine."""
    with backends.activate(request.param) as active:
        yield active


@pytest.fixture(params=backends.MUTABLE)
def mutable(request):
    """Those that can write to `out` and to caches."""
    with backends.activate(request.param) as active:
        yield active


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_missing((yield))


def fail_if_missing(report):
    """In CI on Linux, where every framework can be installed, every one must be there."""
    required = os.environ.get("CI") and sys.platform == "linux"
    if required and report.skipped and "could not import" in str(report.longrepr):
        report.outcome = "failed"
    return report
