"""Flags of older scripts and of `TrainingArguments` that stand for other settings, or that need none."""

import os
from pathlib import PurePath
from typing import Any, Literal

from trainer import console
from trainer.errors import UsageError
from trainer.settings.fields import Group, flag

Strategy = Literal["no", "steps", "epoch"]


class Shorthands(Group):
    """Shorthands"""

    train_dir: str | None = flag(None, "Folder with train.jsonl and eval.jsonl: sets data and eval_data.")
    train_in_8bit: bool | None = flag(None, "quantize int8.", "load_in_8bit")
    adam8bit: bool | None = flag(None, "optim adamw_8bit.")
    use_wandb: bool | None = flag(None, "Add wandb to report_to, or take it out.")
    wandb_api_key: str | None = flag(None, "Sets WANDB_API_KEY; never stored or shown.")
    eval_strategy: Strategy | None = flag(None, "no: do_eval false. epoch: eval_steps -1.", "evaluation_strategy")
    save_strategy: Literal["no", "steps"] | None = flag(None, "no: checkpoint only on a stop and at the end.")
    do_train: bool | None = flag(None, "Always true; to score a model without training, use eval.")
    group_by_length: bool | None = flag(None, "Needless: nothing is padded.")


NEEDLESS = {"group_by_length": "nothing is padded", "do_train": "this command always trains"}
REFUSED = {
    "resume_from_checkpoint": "the same command resumes by itself",
    "push_to_hub": "upload OUTPUT_DIR/model with `hf upload`",
    "deepspeed": "use --fsdp",
    "dataloader_num_workers": "tokens are read from a memory-mapped cache",
    "token": "set HF_TOKEN in the environment",
    "hub_token": "set HF_TOKEN in the environment",
}


def expand(given: Shorthands, layer: dict[str, Any], beneath: dict[str, Any]) -> dict[str, Any]:
    """`layer` with the settings that its shorthands stand for. `beneath` is what it will be laid over."""
    layer = dict(layer)

    def imply(shorthand: str, **settings: Any) -> None:
        for name, value in settings.items():
            if layer.setdefault(name, value) != value:
                raise UsageError(f"--{shorthand} and --{name} contradict each other. Give one of them.")

    if given.train_dir:
        train, held_out = (str(PurePath(given.train_dir, name)) for name in ("train.jsonl", "eval.jsonl"))
        imply("train_dir", data=(train,))
        layer.setdefault("eval_data", (held_out,))
    if given.train_in_8bit is not None:
        imply("train_in_8bit", quantize="int8" if given.train_in_8bit else None)
    if given.adam8bit:
        imply("adam8bit", optim="adamw_8bit")
    elif given.adam8bit is False and "8bit" in (beneath | layer).get("optim", ""):
        imply("adam8bit", optim="adamw_torch_fused")
    if given.eval_strategy:
        imply("eval_strategy", do_eval=given.eval_strategy != "no")
    if given.eval_strategy == "epoch":
        imply("eval_strategy", eval_steps=-1)
    if given.save_strategy == "no":
        imply("save_strategy", save_steps=0, save_minutes=0)
    if "steps" in (given.eval_strategy, given.save_strategy):
        for strategy, name in ((given.eval_strategy, "eval_steps"), (given.save_strategy, "save_steps")):
            if strategy == "steps" and name not in beneath:
                layer.setdefault(name, 500)  # As in TrainingArguments.
    if given.wandb_api_key:
        os.environ["WANDB_API_KEY"] = given.wandb_api_key
    asks_for_wandb = "report_to" not in layer and bool(given.wandb_api_key or layer.get("wandb_project"))
    if given.use_wandb is not None or asks_for_wandb:
        others = tuple(name for name in (beneath | layer).get("report_to", ()) if name != "wandb")
        layer["report_to"] = others if given.use_wandb is False else (*others, "wandb")
    if given.do_train is False:
        raise UsageError("--do_train false leaves nothing to do. To score a model, use `tunecrate eval`.")
    for name, reason in NEEDLESS.items():
        if getattr(given, name) is not None:
            console.notice(f"--{name} is not needed: {reason}.")
    return layer
