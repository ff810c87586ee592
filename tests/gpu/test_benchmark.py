"""The GPU benchmark's parts, at the tiny size."""

import re
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.ci_cases(2)
@pytest.mark.parametrize("part", ["0.6B-nf4", "long-chats", "gemma4", "mixture", "sampling", "long-row"])
def test_a_part_measures_both_contenders_on_the_same_work(part, tmp_path, simulated):
    command = ["make", f"gpu-bench-{part}", f"PYTHON={sys.executable}", f"ARGS=--tiny --models {tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ran out" not in done.stdout
    tables = [table for table in done.stdout.split("\n\n") if "| tunecrate" in table]
    assert tables
    for table in tables:
        assert "Trainer (" in table
        if part != "sampling":  # There, each draws its own tokens.
            ours, *theirs = map(float, re.findall(r"([\d.]+) \|$", table, re.MULTILINE))
            assert theirs == pytest.approx([ours] * len(theirs), abs=0.02)
