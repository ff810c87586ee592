"""The names of the files that a run or a sweep writes, on a disk or in a bucket. Any other file is the user's."""

# Files in a run folder
RECORD = "run.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
HELD_OUT = "held_out.rows"
PROMPT_HASHES = "prompts.hashes"
EXAMPLE_LOSSES = "examples.losses"
GRADES = "judge.grades"
REPLIES = ".replies"  # Also in a sweep's folder. It outlasts --overwrite, since they were paid for.
EVALUATION = ".evaluation.json"
STOP_MARKER = ".stopped"
LOCK = ".lock"

# Folders in a run folder
CHECKPOINTS = "checkpoints"
MODEL = "model"
MERGED = "merged"
REFERENCE = "reference"
TEACHER = "teacher"
EPISODES = "episodes"
MASTERS = "masters"
TRACKERS = "trackers"

# A new run refuses to start beside these if there is no record.
RESERVED = (MODEL, MERGED, CHECKPOINTS, MASTERS, TRACKERS, HELD_OUT, PROMPT_HASHES, EXAMPLE_LOSSES, METRICS, REPORT)
ALL = (RECORD, *RESERVED, REFERENCE, EPISODES, GRADES, EVALUATION, STOP_MARKER, LOCK)

# Files in a checkpoint
MANIFEST = "manifest.json"
STATE = "state.json"

# Regexes of the files in a run's subfolders
MASTER_FILES = r"group-\d+\.safetensors"
CHECKPOINT_FILES = rf"(manifest|state)\.json|(weights|optimizer)(\.\d+)?\.safetensors|{MASTER_FILES}"
REFERENCE_FILES = r"(train|held_out)\.log_probs"
EPISODE_FILES = r"(step|held_out|result)-\d+\.jsonl\.gz"
TRACKER_FILES = r"(wandb|mlflow|tensorboard)\.(json|lock)"
TENSORBOARD_FILES = r"events\.out\.tfevents\.\d+\..*"

# Files in a sweep's folder
SWEEP_RECORD = "sweep.json"
COMPARISON = "compare.html"


def listing(kind: str) -> str:
    """The file in which a command lists its output. `kind` may be a glob's wildcard."""
    return f".tunecrate-{kind}.json"
