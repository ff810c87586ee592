import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

TESTS = """
import pytest

@pytest.mark.quick_cases(2)
@pytest.mark.ci_cases(4)
@pytest.mark.parametrize("number", range(8))
def test_one(number): ...
"""


@pytest.mark.parametrize(
    ("selection", "numbers"),
    [("not slow and not exhaustive", [0, 4]), ("slow", [2, 6]), ("exhaustive", [1, 3, 5, 7])],
)
def test_each_case_is_in_one_suite(tmp_path, selection, numbers):
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "tests.support.tiers"]
    command += ["-p", "no:cacheprovider", "--collect-only", "-q", "-m", selection, tmp_path]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [int(line[-2]) for line in listed.splitlines() if line.endswith("]") and "::" in line] == numbers
