"""Signal runs or close their pipes at seeded moments, damage their checkpoints, and compare the final bits."""

import argparse
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import common, forked, tiny, tiny_agent, vision_families
from benchmarks.tiny_reward import NAME as REWARD

COMMANDS = {
    "sft": ["--optim=adamw_8bit"],
    "lora": ["--lora_dropout=0.1", "--val_set_size=4", "--eval_steps=3", "--load_best_model_at_end"],
    "int8": ["--lora_dropout=0.1"],
    "dyntrain": ["--quantize", "--max_instant_params=0.016", "--reshuffle_steps=3", "--churn_percent=50"],
    "dpo": ["--val_set_size=4", "--eval_steps=3"],
    "kto": ["--use_lora"],
    "grpo": ["--use_lora", f"--reward={REWARD}", "--max_completion_length=6", "--beta=0.1", "--val_set_size=4"],
}
# The first word is the command. Later flags win, and {} is the folder of the inputs.
OTHERS = {
    "train": ["--require_gain=false", "--val_set_size=4"],
    "distill": ["--teacher={}/teacher", "--max_completion_length=40", "--val_set_size=4"],
    "distill on-policy": ["--teacher={}/teacher", "--on_policy", "--use_lora", "--max_completion_length=4"],
    "grpo with tools": [
        *("--model={}/agent", "--data={}/asked.jsonl", "--tools={}/tools.py", "--reward={}/tools.py:reward"),
        *("--use_lora", "--num_generations=2", "--max_turns=2", "--max_completion_length=40", "--max_steps=4"),
    ],
    "lora on images": ["--model={}/sighted", "--data={}/pictures", "--max_steps=4"],
    "lora sweep": ["--sweep={lora_r: [2, 4]}", "--val_set_size=4", "--max_steps=4"],
    "predict": ["--max_new_tokens=6", "--temperature=1"],
}
CASES = COMMANDS | OTHERS
FEEDBACK = {"dpo": tiny.pairs, "kto": tiny.labelled}
# SIGPIPE stands for closing the readers of stdout and stderr, which the run must survive.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE)
USERS_FILE = "copy/.env"  # A user's file in --model_dir, so that the result is moved in file by file.
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "shutil.rmtree")
# A trial signals in one of these phases, recognised by part of a file's path, or at a random time.
PHASES = {"save": ".partial/", "pruning": ".removed", "export": ".model.partial", "copy": "/copy", "record": "run.json"}
PHASES |= {"reference": ".log_probs", "teacher": "teacher", "episodes": "/episodes", "sweep": "sweep.json"}


@dataclass
class Trial:
    command: str
    phase: str
    signal: str
    damaged: bool
    seconds_to_exit: float | None
    problem: str | None


def close_pipes() -> None:
    """Replace stdout and stderr with a pipe whose read end is closed."""
    reader, writer = os.pipe()
    os.close(reader)
    for stream in (1, 2):
        os.dup2(writer, stream)


def _close_pipes_after(seconds: float) -> None:
    timer = threading.Timer(seconds, close_pipes)
    timer.daemon = True
    timer.start()


def _signal_at_file_operation(folder: Path, part: str, count: int, number: int, notes: Path) -> None:
    """Signal this process just before its `count`th file operation on a matching path, and log each one."""
    descriptor, seen = os.open(notes, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), [0]

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        paths = " ".join(map(str, arguments[:2])) if event in FILE_EVENTS else ""
        if str(folder) in paths and part in paths:
            os.write(descriptor, f"{time.time()} {paths}\n".encode())
            seen[0] += 1
            if seen[0] == count:
                if number in (signal.SIGPIPE, signal.SIGHUP):  # A real hangup also closes the terminal.
                    close_pipes()
                os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def _prepare(more: Any) -> None:
    from trainer.run import checkpoints
    from trainer.setup.inference import predict

    checkpoints.BACKGROUND_BYTES = 0  # Tiny checkpoints would be published before the next step starts.
    predict.CHUNK_ROWS["cpu"] = 4
    if more:
        more()


def outcome(folder: Path) -> tuple[str, list[Any]]:
    copied = {path.name: path.is_dir() or path.read_bytes() for path in (folder / "copy").iterdir()}
    checksums = ""
    logged = []
    for record in sorted(folder.rglob("run.json")):
        checksums += json.loads(record.read_text()).get("weights_sha256") or "unfinished"
        lines = map(json.loads, record.with_name("metrics.jsonl").read_text().splitlines())
        logged += [{name: value for name, value in line.items() if name != "seconds"} for line in lines]
    return checksums, [*logged, copied]


def _write_inputs(root: Path) -> None:
    from PIL import Image

    tiny.save_model(root / "teacher", "qwen3", eos_token_id=list(range(100, 140)))
    tiny_agent.save(root / "agent")
    tiny.write_rows(root / "asked.jsonl", tiny_agent.prompts(9))
    (root / "tools.py").write_text(tiny_agent.TOOLS)
    vision_families.save(root / "sighted", "SmolVLM")
    for number in range(8):
        path = root / "pictures" / tiny.WORDS[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12 + number, 16), (30 * number, 90, 0)).save(path)


def _damage(folder: Path, rng: random.Random) -> bool:
    checkpoints = sorted((folder / "checkpoints").glob("step-*"), key=lambda path: int(path.name[5:]))
    if not checkpoints:
        return False
    victim = rng.choice(sorted(checkpoints[-1].iterdir()))
    data, kind = bytearray(victim.read_bytes()), rng.choice(("flip", "cut", "remove"))
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    victim.unlink() if kind == "remove" else victim.write_bytes(data if kind == "flip" else data[: len(data) // 2])
    return True


class Bench:
    def __init__(self, root: Path) -> None:
        self.root = root
        model = tiny.save_model(root / "model", attention_dropout=0.1)
        self.data = {
            name: tiny.write_rows(root / f"{name}.jsonl", FEEDBACK.get(name, tiny.chats)(20)) for name in CASES
        }
        self.flags = [f"--model={model}", f"--cache_dir={root}", "--max_steps=10", "--save_steps=2"]
        self.flags += ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=2", "--learning_rate=1e-2"]
        self._unbroken: dict[str, tuple[Any, float, list[str]]] = {}

    def _start(self, case: str, folder: Path, prepare: Any = None) -> Any:
        if case in OTHERS and not (self.root / "teacher").exists():
            _write_inputs(self.root)
        flags = [*self.flags, f"--output_dir={folder}", *[f"--model_dir={folder}/copy"] * ("sweep" not in case)]
        if case == "predict":
            flags = [*self.flags[:2], f"--output={folder}/copy/answers.csv"]
        flags += [f"--data={self.data[case]}", *(flag.replace("{}", str(self.root)) for flag in CASES[case])]
        argv = [case.split()[0], *{flag.partition("=")[0]: flag for flag in flags}.values()]
        if not folder.exists():
            (folder / USERS_FILE).parent.mkdir(parents=True)
            (folder / USERS_FILE).write_text("mine")
        return forked.start(argv, folder.with_suffix(".log"), prepare=partial(_prepare, prepare))

    def unbroken(self, command: str) -> tuple[Any, float, list[str]]:
        """Run without interruption. Return the outcome, the duration and the file operations."""
        if command not in self._unbroken:
            folder, notes = self.root / command.replace(" ", "_"), self.root / "notes"
            process = self._start(command, folder, partial(_signal_at_file_operation, folder, "", 0, 0, notes))
            started = time.time()
            if forked.wait(process):
                raise RuntimeError(folder.with_suffix(".log").read_text())
            self._unbroken[command] = outcome(folder), time.time() - started, notes.read_text().splitlines()
        return self._unbroken[command]

    def trial(self, seed: int) -> Trial:
        rng, command = random.Random(seed), list(CASES)[seed % len(CASES)]
        expected, duration, operations = self.unbroken(command)
        phases = [name for name, part in PHASES.items() if any(part in operation for operation in operations)]
        number, phase = SIGNALS[seed % len(SIGNALS)], rng.choice([*phases, "any time", "any time"])
        folder, notes = self.root / f"trial-{seed}", self.root / f"notes-{seed}"
        if phase in PHASES:
            count = rng.randint(1, sum(PHASES[phase] in operation for operation in operations))
            code = forked.wait(
                self._start(
                    command, folder, partial(_signal_at_file_operation, folder, PHASES[phase], count, number, notes)
                )
            )
            signalled = float(notes.read_text().splitlines()[count - 1].split()[0])
        elif number == signal.SIGPIPE:
            delay = rng.uniform(0.05, 0.75) * duration
            code, signalled = forked.wait(self._start(command, folder, partial(_close_pipes_after, delay))), 0.0
        else:
            process = self._start(command, folder)
            time.sleep(rng.uniform(0.05, 0.75) * duration)
            signalled = time.time()
            if process.exitcode is None:
                os.kill(process.pid, number)
            code = forked.wait(process)
        seconds = time.time() - signalled if code == 75 else None
        damaged = rng.random() < 0.35 and _damage(folder, rng)
        problem = None
        # No program can catch a signal before its first line. Such a run must still resume.
        never_started = code == -number and not folder.with_suffix(".log").exists()
        if not never_started and code not in (0, {signal.SIGKILL: -number, signal.SIGPIPE: 0}.get(number, 75)):
            problem = f"the signalled run exited {code}"
        elif code == 0 and outcome(folder) != expected:
            problem = "it exited 0 without the unbroken run's result"
        elif code := forked.wait(self._start(command, folder)):
            problem = f"the resumed run exited {code}"
        elif outcome(folder) != expected:
            problem = "the weights, the metrics or the files in --model_dir differ"
        if problem:
            problem += ":\n" + folder.with_suffix(".log").read_text()[-2000:]
        return Trial(
            command, phase, "closed pipes" if number == signal.SIGPIPE else number.name, damaged, seconds, problem
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    options = parser.parse_args()
    count = options.trials
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(options.jobs) as pool:
        bench = Bench(Path(root))
        for case in list(CASES)[:count]:
            bench.unbroken(case)
        trials = []
        for seed, trial in enumerate(pool.map(bench.trial, range(count))):
            trials.append(trial)
            if trial.problem:
                print(f"Trial {seed}: {trial}", flush=True)
    exits = [trial.seconds_to_exit for trial in trials if trial.seconds_to_exit is not None]
    print(
        f"{sum(not trial.problem for trial in trials)} of {count} ended on the unbroken run's bits. {common.hardware()}"
    )
    for field in ("command", "signal", "phase", "damaged"):
        print(f"By {field}: {dict(Counter(getattr(trial, field) for trial in trials))}")
    print(f"Signal to exit: median {statistics.median(exits):.2f} s, longest {max(exits):.2f} s ({len(exits)} stops)")
    sys.exit(any(trial.problem for trial in trials))


if __name__ == "__main__":
    main()
