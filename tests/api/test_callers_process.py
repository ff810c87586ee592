"""The process that says `import tunecrate` stays as it is, and may have a `trainer` of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

import tunecrate
from tests.support.helpers import ROOT
from trainer import errors
from trainer.commands import results
from trainer.rewards import functions
from trainer.rewards.calls import RewardInput
from trainer.user_code import process

ROW = RewardInput("q", "four", "", {}, "line 1")


@pytest.fixture
def python(tmp_path):
    """Write files to a user's folder, run Python there, and return the lines that it prints."""

    def run(*arguments, files):
        for name, code in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(code))
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


@pytest.mark.slow
def test_the_import_and_a_call_change_nothing(python):
    script = """
        import builtins, gc, logging, os, random, signal, sys, threading, warnings

        def state():
            return {
                "imports": (list(sys.meta_path), list(sys.path), list(sys.path_hooks), builtins.__import__),
                "environment": (dict(os.environ), os.getcwd()),
                "signals": [signal.getsignal(number) for number in signal.valid_signals()],
                "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
                "warnings": (list(warnings.filters), warnings.showwarning),
                "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
                "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
                "random": random.getstate(),
                "streams": (sys.stdout, sys.stderr, sys.excepthook, threading.active_count()),
                "torch": "torch" in sys.modules,
            }

        def changed():
            return [name for name, value in state().items() if value != before[name]]

        def refused_call(**flags):
            try:
                tunecrate.grpo(model="m", data=[{"prompt": "a"}], lora_r=0, **flags)
            except tunecrate.UsageError as error:
                assert "lora_r" in str(error), error

        before = state()
        import trainer, tunecrate
        print(changed())
        assert tunecrate.recipes()
        refused_call()
        print(changed())

        import datasets.utils._dill  # Passing a function needs it, and the libraries that it loads add warning filters.
        before = state()
        refused_call(reward=lambda completions: [0])
        print(changed(), before["torch"])
    """
    assert python("script.py", files={"script.py": script}) == ["[]", "[]", "[] False"]


def test_without_a_trainer_of_ones_own_the_classes_are_the_package_s():
    assert (tunecrate.UsageError, tunecrate.Run) == (errors.UsageError, results.Run)
    assert tunecrate.UsageError.__module__ == "trainer.errors"


CALLS = """
assert tunecrate.recipes("demo")["lora_r"] == 16
for command, flag in ((tunecrate.lora, "lora_r"), (tunecrate.evaluate, "lora_rank")):  # Refused there, and here.
    try:
        command(model="m", data=[{"text": "a"}], **{flag: 0})
    except tunecrate.UsageError as error:
        assert flag in str(pickle.loads(pickle.dumps(error))), error
assert type(pickle.loads(pickle.dumps(tunecrate.Run(step=1)))) is tunecrate.Run
"""
MODULE = {"trainer.py": "OWNER = 'me'"}
PACKAGE = {"trainer/__init__.py": "from trainer.errors import OWNER", "trainer/errors.py": "OWNER = 'me'"}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("files", "imports"),
    [
        (MODULE, "trainer, tunecrate"),
        (PACKAGE, "trainer, tunecrate"),
        (PACKAGE, "tunecrate"),
        ({"trainer.py": "import tunecrate\nOWNER = 'me'"}, "trainer, tunecrate"),
    ],
)
def test_a_trainer_of_ones_own_keeps_its_name(python, files, imports):
    script = f"import pickle, sys\nhooks = list(sys.meta_path)\nimport {imports}\n{CALLS}"
    script += "import trainer\nprint(trainer.OWNER, sys.meta_path == hooks, 'trainer.settings' in sys.modules)"
    assert python("script.py", files=files | {"script.py": script}) == ["me True False"]


def test_a_script_named_trainer_runs_once(python):
    assert python("trainer.py", files={"trainer.py": f"print('ran')\nimport pickle, tunecrate\n{CALLS}"}) == ["ran"]


def test_the_command_line_beside_a_trainer_of_ones_own(python):
    assert "qlora" in "".join(python("-m", "tunecrate", "recipes", files={"trainer.py": "raise SystemExit(9)"}))


@pytest.mark.slow
def test_reward_functions_that_use_a_trainer_of_ones_own(python, tmp_path):
    files = {
        "trainer/__init__.py": "",
        "trainer/rewards.py": """
            from trainer import errors
            def size(text): return len(text[0]["content"]) * errors.SCALE
            def in_the_package(completions): return list(map(size, completions))
        """,
        "trainer/errors.py": "SCALE = 1",
        "script.py": """
            import multiprocessing, pathlib
            from tunecrate import _callables

            def store(function):
                print(_callables.store(function, "reward", pathlib.Path("cache")))

            async def imports_it(completions):
                from trainer.rewards import size
                return [size(completions[0])]
            store(imports_it)

            import trainer.rewards
            def with_a_pool(completions):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    return pool.map(trainer.rewards.size, completions)
            store(with_a_pool)

            trainer.errors.SCALE = 10
            store(trainer.rewards.in_the_package)
        """,
    }
    scores = []
    for entry in python("script.py", files=files):
        with process.closing_shared():
            (function,) = functions.load("reward", [entry])
            scores += function([ROW])
    assert scores == [4, 4, 40]
    with process.closing_shared(), pytest.raises(errors.RewardError, match=r"KeyError.*trainer/rewards.py, line 3"):
        (tmp_path / "trainer/rewards.py").write_text("\n\ndef in_the_package(completions): return {}[0]")
        functions.load("reward", [entry])[0]([ROW])


@pytest.mark.slow
def test_a_script_named_trainer_trains_on_its_rows_and_its_reward(python, model):
    script = f"""
        import tunecrate

        def total(completion_ids):
            return list(map(sum, completion_ids))

        rows = [{{"prompt": word}} for word in ("red", "boat", "tree", "stone")]
        run = tunecrate.grpo(
            model="{model}", data=rows, reward=total, max_steps=1, max_completion_length=4, output_dir="run"
        )
        print(run.step, run.metrics[0]["reward/total"] > 0)
    """
    assert python("trainer.py", files={"trainer.py": script}) == ["1 True"]
