"""How a run trains: its validation, length, optimizer and extensions."""

from typing import Literal

from pydantic import field_validator

from trainer.settings.fields import Role, SettingsGroup, flag

Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
OptimizerName = Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adamw_bnb_8bit", "sgd"]

DEFAULT_SEED = 42


class ValidationSettings(SettingsGroup):
    """Validation"""

    eval_data: tuple[str, ...] = flag(
        (),
        "Held-out data, in any form that data takes.",
        free=True,
        roles=Role.PATH | Role.BESIDE_RECIPE,
        replaces=("val_set_size",),
    )
    eval_split: str | None = flag(None, "Split or sheet of eval_data (unset: validation or test).", free=True)
    val_set_size: float = flag(
        0,
        "Examples to hold out of data: a count, or a share below 1.",
        "eval_dataset_size",
        ge=0,
        roles=Role.COMMON,
        replaces=("eval_data",),
    )
    do_eval: bool | None = flag(
        None, "Evaluate during the run (unset: if there is held-out data).", free=True, roles=Role.PICKS_BEST
    )
    eval_steps: int | None = flag(
        None,
        "Evaluate every N steps (unset or -1: each epoch; 0: at the end).",
        free=True,
        ge=-1,
        roles=Role.PICKS_BEST | Role.NEEDS_HELD_OUT,
    )
    eval_on_start: bool = flag(False, "Evaluate before the first step too.", free=True, roles=Role.NEEDS_HELD_OUT)
    eval_samples: int = flag(
        0,
        "Held-out prompts to answer before and after training.",
        free=True,
        ge=0,
        roles=Role.NOT_REPLAYED | Role.NEEDS_HELD_OUT,
    )
    eval_prompt: str | None = flag(
        None, "Text to answer with 100 tokens at each evaluation.", free=True, roles=Role.MODEL_TEXT
    )
    load_best_model_at_end: bool = flag(
        False, "Save the weights with the best held-out score.", roles=Role.NEEDS_HELD_OUT
    )
    early_stopping_patience: int | None = flag(
        None,
        "Finish after N evaluations in a row without a better held-out score.",
        ge=1,
        roles=Role.NEEDS_HELD_OUT,
    )
    require_gain: bool = flag(
        False,
        "Exit 4, and upload nothing, unless the result beats its start on the held-out rows.",
        free=True,
        roles=Role.NEEDS_HELD_OUT | Role.NOT_REPLAYED,
    )

    def steps_between_evaluations(self, steps_per_epoch: int) -> int:
        """0 means only at the end."""
        if self.eval_steps is None or self.eval_steps == -1:
            return steps_per_epoch
        return self.eval_steps

    @property
    def evaluation_decides(self) -> bool:
        """Whether the held-out score decides which weights are saved."""
        return self.load_best_model_at_end or bool(self.early_stopping_patience)


class BatchSettings(SettingsGroup):
    """Length and batch"""

    num_train_epochs: float = flag(
        3,
        "Passes over the data.",
        "num_epochs",
        "epochs",
        gt=0,
        roles=Role.COMMON,
        replaces=("max_steps",),
    )
    max_steps: int | None = flag(
        None, "Steps to train, in place of num_train_epochs.", ge=1, roles=Role.COMMON, replaces=("num_train_epochs",)
    )
    per_device_train_batch_size: int | None = flag(
        None,
        "Most examples in a micro-batch (unset: counts as 8).",
        "per_device_batch_size",
        "train_batch_size",
        ge=1,
        roles=Role.BATCH,
    )
    gradient_accumulation_steps: int | None = flag(
        None,
        "Batches per step and device (unset: 1).",
        "grad_accum_steps",
        ge=1,
        roles=Role.BATCH | Role.PER_ATTEMPT,
        replaces=("global_batch_size",),
    )
    global_batch_size: int | None = flag(
        None,
        "Examples per step; in grpo, prompts (unset: batch x accumulation x devices).",
        ge=1,
        roles=Role.CHOSEN | Role.BATCH | Role.COMMON,
        replaces=("gradient_accumulation_steps",),
    )
    data_weights: tuple[str, ...] = flag(
        (), "Each source's share of the examples, in order or as NAME=SHARE. An epoch is a pass over the first."
    )
    packing: bool = flag(False, "Count the batch in rows of max_length tokens; examples stay isolated.")
    shuffle: bool = flag(True, "Take the examples in a new seeded order each epoch.")
    seed: int = flag(DEFAULT_SEED, "Seed of the order, the held-out split, adapters and dropout.", ge=0, lt=2**32)

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: object) -> object:
        return None if value in (-1, "-1") else value


class OptimizerSettings(SettingsGroup):
    """Optimizer"""

    optim: OptimizerName = flag("adamw_torch_fused", "The optimizer.")
    learning_rate: float | None = flag(
        None,
        "Peak learning rate (unset: chosen for the model's width and what trains).",
        "lr",
        ge=0,
        roles=Role.CHOSEN | Role.COMMON,
    )
    lr_scheduler_type: Schedule = flag("linear", "How the learning rate changes over the run.")
    warmup_steps: int | None = flag(
        None, "Steps over which the learning rate rises from zero.", ge=0, roles=Role.CHOSEN, replaces=("warmup_ratio",)
    )
    warmup_ratio: float | None = flag(
        None,
        "Warm-up length, as a share of the run (unset: 0.1).",
        ge=0,
        le=1,
        roles=Role.CHOSEN,
        replaces=("warmup_steps",),
    )
    weight_decay: float = flag(0, "Decay of matrices; biases and norms have none.", ge=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off.", ge=0)
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", ge=0, lt=1, needs="uses_adam")
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.", ge=0, lt=1, needs="uses_adam")
    adam_epsilon: float = flag(1e-8, "Added to Adam's denominator.", gt=0, needs="uses_adam")

    @property
    def uses_adam(self) -> bool:
        return self.optim != "sgd"


class ExtensionSettings(SettingsGroup):
    """Your own code"""

    objective: str | None = flag(
        None,
        "The loss, as FILE.py:CLASS (unset: the command's own).",
        roles=Role.CODE | Role.BY_CONTENT | Role.PATH,
    )
    method: str | None = flag(
        None,
        "Which weights `sft` trains, as FILE.py:CLASS (unset: all).",
        roles=Role.CODE | Role.BY_CONTENT | Role.PATH,
    )
    callback: tuple[str, ...] = flag(
        (),
        "Classes that observe the run, as FILE.py:CLASS.",
        free=True,
        roles=Role.CODE | Role.PATH | Role.PER_ATTEMPT,
    )


class TokenAndExpertSettings(SettingsGroup):
    """Tokens, experts and vision"""

    train_vision: bool = flag(False, "Also train the vision tower and its projector.")
    add_tokens: tuple[str, ...] = flag(
        (), "Tokens to add to the tokenizer. Their rows train, also under an adapter.", roles=Role.MODEL_TEXT
    )
    router_aux_loss_coef: float | None = flag(
        None,
        "Weight of the experts' load-balancing loss, where the router trains (unset: the model's own).",
        ge=0,
        roles=Role.CHOSEN,
    )
