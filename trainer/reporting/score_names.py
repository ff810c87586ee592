"""The keys of an evaluation's result, and which of them to show."""

from collections.abc import Mapping

OF_REFERENCES = ("loss", "perplexity", "token_accuracy")
OF_COMPLETIONS = ("exact_match", "rouge_l", "json_valid", "stop_rate", "choice_accuracy")
OF_PREFERENCES = (
    "preference_accuracy",
    "preference_margin",
    "chosen_log_prob",
    "rejected_log_prob",
    "reward_accuracy",
    "reward_margin",
)
OF_CLASSES = ("accuracy", "macro_f1", "calibration_error", "automated_at_95", "automated_at_99")
OF_CALLS = ("tool_name", "tool_arguments")
BUILT_IN = (*OF_REFERENCES, *OF_COMPLETIONS, *OF_PREFERENCES)
FIELD_PREFIX = "field/"  # A field of JSON completions.
SOURCE_LOSS_PREFIX = "loss/"  # The loss on one source of the data.

COUNTS = ("tokens", "examples", "answers", "fields_left_out")
DETAILS = (
    *("base", "comparison", "computed_tokens", "predictions", "intervals", "confusions", "confusions_left_out"),
    *("unanswered", "usage"),
)
CLASS_DETAILS = ("classes", "confusion_matrix", "threshold_at_95", "threshold_at_99", "forgetting")
IN_PREDICTIONS = ("example", "row", "prompt", "reference", "prediction")
RESERVED = {*BUILT_IN, *COUNTS, *DETAILS, *CLASS_DETAILS, *IN_PREDICTIONS}  # No `--metric` may have these names.


def shown(scores: Mapping[str, object]) -> list[str]:
    """The names of the scores that mean something for the task, the most telling first."""
    hidden = {*DETAILS, *CLASS_DETAILS}
    has_fields = any(name.startswith(FIELD_PREFIX) for name in scores)
    if "classes" in scores:
        hidden |= {"perplexity", "token_accuracy", "tokens", "rouge_l"}
    if not has_fields and ("classes" in scores or not scores.get("json_valid")):
        hidden.add("json_valid")
    names = [name for name in scores if name not in hidden]
    leading = [name for name in OF_CLASSES if name in names]
    return leading + [name for name in names if name not in leading]
