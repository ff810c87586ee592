"""A model that goes on with the same task still knows the classes that the new rows lack."""

import copy

from trainer.data import answer_format
from trainer.data.answer_format import AnswerFormat
from trainer.data.dataset import Dataset
from trainer.runtime import console


def answers_of(dataset: Dataset, parent: AnswerFormat | None, uses_classes: bool) -> AnswerFormat | None:
    if not (parent and uses_classes):
        return dataset.answers
    labels = dataset.labels
    answers = copy.deepcopy(dataset.answers) or AnswerFormat(classes={}, fields={})
    if labels and labels["fields"].keys() == parent["fields"].keys():
        for name, known in parent["classes"].items():
            if name in answers["classes"] or _are_classes(labels["classes"].get(name, {}), known):
                _inherit(answers, name, labels, parent)
    if not answers["classes"] and parent["classes"]:
        console.notice(
            "These rows have other answers than the parent's classes. So the new model writes freely in `predict` "
            "and `eval`, and gives no confidence."
        )
    return answers if answers["classes"] or answers["fields"] else None


def _are_classes(labels: dict[str, int], known: dict[str, int]) -> bool:
    """Whether a few rows, such as corrections or one new class, go on with a list."""
    rare = [
        label for label, rows in labels.items() if label not in known and rows < answer_format.FEWEST_ROWS_PER_CLASS
    ]
    return bool(labels) and len(rare) <= min(1, len(labels) - 1)


def _inherit(answers: AnswerFormat, name: str, labels: AnswerFormat, parent: AnswerFormat) -> None:
    present = labels["classes"][name]
    missing = [label for label in parent["classes"][name] if label not in present]
    answers["classes"][name] = present | dict.fromkeys(missing, 0)
    if name in answers["fields"]:
        values = [value for value in parent["fields"][name]["values"] if answer_format.label_of(value) in missing]
        answers["fields"][name]["values"] = [*labels["fields"][name]["values"], *values]
        answers["fields"][name]["longest"] = max(map(len, answers["classes"][name]))
    if missing:
        console.say(
            f"It keeps {len(missing):,} more class(es) of its parent: {console.excerpt(', '.join(missing), 200)}"
        )
    spellings = {answer_format.folded(label): label for label in present}
    for label in missing:
        if other := spellings.get(answer_format.folded(label)):
            console.notice(
                f"{other!r} is {label!r} in the parent, so they are two classes. Correct it if they are one."
            )
