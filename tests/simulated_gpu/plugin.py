"""A pytest session of GPU tests alone gets simulated cards where there are no real ones.

They can't be taken out of a process again, so the other tests run in a session of their own.
"""

import os
import sys
from pathlib import Path

import pytest

from tests import simulated_gpu


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    chosen = early_config.known_args_namespace
    files = [Path(name).name for name in chosen.file_or_dir]
    only_gpu = chosen.markexpr.split()[:1] == ["gpu"] or (files and all(name.startswith("test_gpu") for name in files))
    if not only_gpu or "torch" in sys.modules:
        return
    if not (reason := simulated_gpu.unavailable_reason()):
        os.environ["OMP_NUM_THREADS"] = "1"
        simulated_gpu.install()
    elif os.environ.get("CI") and not Path("/dev/nvidiactl").exists():
        raise pytest.UsageError(f"Every GPU test would be skipped: {reason}.")
