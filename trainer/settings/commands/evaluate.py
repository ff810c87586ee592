"""The settings of `eval`."""

from trainer.settings.fields import Role, flag
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.endpoints import EndpointSettings, JudgeSettings
from trainer.settings.groups.model import ComputeSettings, ModelSettings
from trainer.settings.groups.output import OutputSettings
from trainer.settings.groups.training import DEFAULT_SEED


class EvalSettings(
    ModelSettings, DataSettings, ComputeSettings, AgentSettings, EndpointSettings, JudgeSettings, OutputSettings
):
    """Evaluation"""

    limit: int = flag(
        0, "Score only the first N examples (of each task, with tasks); 0 scores all.", ge=0, roles=Role.COMMON
    )
    generate: bool = flag(False, "Also generate answers and score them against the references.", roles=Role.COMMON)
    metric: tuple[str, ...] = flag(
        (),
        "More scores of the answers: judge:RUBRIC.md, FILE.py:FUNCTION, MODULE:FUNCTION, or a built-in reward.",
        roles=Role.COMMON,
    )
    compare: bool = flag(False, "Score the base model too, side by side.", roles=Role.COMMON)
    forgetting: bool = flag(
        False, "Also ask general questions, and show which the training has lost.", roles=Role.COMMON
    )
    base_model: str | None = flag(
        None, "The base of an adapter or a comparison, if not the recorded one.", spelled="base", roles=Role.PATH
    )
    prompt: str | None = flag(None, "Answer this text and do nothing else.", roles=Role.COMMON)
    max_new_tokens: int = flag(
        256, "Most tokens in an answer (unset: more, if a reference is long).", ge=1, roles=Role.COMMON
    )
    temperature: float = flag(0, "Sampling temperature; 0 takes the likeliest token.", ge=0)
    top_p: float = flag(1, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    seed: int = flag(DEFAULT_SEED, "Seed of sampling.", ge=0, lt=2**32)
    output_dir: str | None = flag(
        None,
        "Folder for eval.json and predictions.jsonl (unset, with generate: outputs/eval).",
        roles=Role.PATH | Role.COMMON,
    )
    overwrite: bool = flag(
        False,
        "Replace an earlier eval's files (unset: they are kept, as eval-1.json and predictions-1.jsonl).",
        "overwrite_output_dir",
        roles=Role.COMMON,
    )
    tasks: tuple[str, ...] = flag((), "lm-evaluation-harness tasks to run.", roles=Role.COMMON)
    include_path: str | None = flag(None, "Folder with your own harness tasks.", roles=Role.PATH)
    num_fewshot: int | None = flag(None, "Worked examples before each harness question.", ge=0)
    fail_under: tuple[str, ...] = flag((), "Exit 4 if a score is below its bound: exact_match=0.8.", roles=Role.COMMON)
    fail_over: tuple[str, ...] = flag((), "Exit 4 if a score is above its bound: loss=1.5.", roles=Role.COMMON)
