"""What earlier releases did otherwise. A run keeps its release's behaviour to its end, so that it ends on its bits."""

from enum import StrEnum, auto
from typing import Any


class Legacy(StrEnum):
    # Release 1.0
    SPACE_IN_PROMPT = auto()  # The space at a prompt template's end doesn't train.
    LORA_ON_EVERY_LINEAR = auto()  # Routers are adapted too, and fused experts are not.
    UNQUANTIZED_EXPERTS = auto()
    UNLIMITED_PADDING = auto()  # A padded micro-batch may be mostly padding.
    ONLY_ADDED_TOKEN_ROWS = auto()  # Rows that the base has, but never learned, stay frozen under an adapter.
    NO_BALANCING_LOSS = auto()
    TOWERS_IN_CHECKPOINTS = auto()
    # Releases 1.0 and 1.1
    FIRST_READER = auto()  # Rows are read, screened and templated as version 1 did.
    SPLIT_BY_POSITION = auto()  # Held-out rows are drawn by position, and not by their prompt's hash.
    ONE_COSINE_CYCLE = auto()
    FIRST_REWARDS = auto()  # The built-in rewards score as in version 1.
    FROZEN_NEW_TOKENS = auto()  # Frozen embeddings stay frozen even if there are tokens to learn.
    UNCHECKED_LENGTHS = auto()  # A completion may pass the model's limit, or be too short for its reference.
    DEFAULT_MAX_LENGTH = auto()  # A `max_length` of 2048 was a default, and nobody asked for it.
    SPELLED_STOP_TOKENS = auto()  # The model may have learned to spell its stop token.
    FIRST_ATTENTION = auto()  # On a GPU, all layers have one back end, which makes one call or builds dense masks.
    FIRST_ARITHMETIC = auto()  # MKL's matmuls, the whole last block, peft's DoRA, and no shared recurrent state.


_ALL = tuple(Legacy)
BY_MODEL_RULES = {1: _ALL, 2: _ALL[_ALL.index(Legacy.FIRST_READER) :], 3: ()}


def named(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace `model_rules`, the number that older records and recipes have, by the names of its behaviours."""
    upgraded = dict(settings)
    number = str(upgraded.pop("model_rules", None))
    if number.isdigit() and int(number) in BY_MODEL_RULES:
        upgraded["legacy"] = [str(behaviour) for behaviour in BY_MODEL_RULES[int(number)]]
    return upgraded
