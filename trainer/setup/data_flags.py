"""Refuse the data flags that can't take effect on the data that was read."""

from collections.abc import Sequence
from typing import TypeVar

from trainer.data import answer_format
from trainer.data.dataset import Dataset
from trainer.data.formats.messages import REASONING_KEYS
from trainer.data.readers import file_rows
from trainer.data.readers.rows import column_key
from trainer.data.readers.sources import Source
from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError, nearest
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings
from trainer.settings.request import Request

D = TypeVar("D", bound=DataSettings)
CHAT_FORMATS = {"chat", "turn"}
PAIR_FORMATS = {"pair", "choice"}


def check_use(request: Request[D], dataset: Dataset) -> Request[D]:
    request = _check_reading(request, dataset)
    request = _check_composing_columns(request, dataset)
    _check_commits(request, dataset)
    if not dataset.classes:
        request = request.without(("similar_labels",), "the answers don't come from a short list")
    elif dataset.spellings and not request.settings.similar_labels:
        console.notice(answer_format.describe_spellings(dataset.spellings))
    _check_named_columns(request, dataset)
    return _check_prompting(request, dataset)


def check_file_types(request: Request[D], sources: Sequence[Source]) -> Request[D]:
    kinds = {source.kind for source in sources}
    if kinds <= {"dataset", "images", *file_rows.BINARY_FORMATS}:
        request = request.without(("encoding",), "the data has no text file")
    if "xlsx" not in kinds:
        request = request.without(("sheet", "hidden_rows"), "the data has no Excel workbook")
    return request


def _check_reading(request: Request[D], dataset: Dataset) -> Request[D]:
    request = check_file_types(request, dataset.train_sources + dataset.eval_sources)
    if not dataset.has_images:  # An inherited max_pixels stays, for the result.
        request = request.without(sorted(request.given & {"image_folder", "max_pixels"}), "the data has no images")
    if "choice" not in dataset.formats:
        request = request.without(("answer_format",), "the data has no multiple-choice rows")
    return request


def _check_composing_columns(request: Request[D], dataset: Dataset) -> Request[D]:
    present = set(map(column_key, dataset.column_names))
    for flag in ("prompt_columns", "completion_columns", "image_columns"):
        if present.isdisjoint(map(column_key, getattr(request.settings, flag))):
            request = request.without((flag,), f"the data has no such column (its columns: {_columns_of(dataset)})")
    return request


def _check_named_columns(request: Request[D], dataset: Dataset) -> None:
    settings = request.settings

    def require(flag: str, entries: Sequence[str], known: Sequence[str]) -> None:
        for entry in entries:
            column = entry.partition("=")[0].strip()
            if column_key(column) not in map(column_key, known):
                raise UsageError(
                    f"--{flag} names '{column}', and there is no such column.{nearest(column, dataset.column_names)} "
                    f"The columns: {_columns_of(dataset)}."
                )

    if "image_columns" in request.typed:
        require("image_columns", settings.image_columns, dataset.column_names)
    require("drop_rows", settings.drop_rows, dataset.column_names)
    require("ignore_columns", settings.ignore_columns, (*dataset.column_names, *REASONING_KEYS))


def _columns_of(dataset: Dataset) -> str:
    return console.excerpt(", ".join(dict.fromkeys(dataset.column_names)), 200) or "none"


def hub_commits(dataset: Dataset) -> tuple[str, ...]:
    """NAME=COMMIT for each hub data set that was read."""
    return tuple(sorted({source.commit for source in dataset.train_sources + dataset.eval_sources if source.commit}))


def _check_commits(request: Request[D], dataset: Dataset) -> None:
    if "dataset_commits" not in request.typed:
        return
    named = {entry.partition("=")[0] for entry in request.settings.dataset_commits}
    read = {entry.partition("=")[0] for entry in hub_commits(dataset)}
    if unused := named - read:
        raise UsageError(
            f"--dataset_commits can't take effect: the data has no hub data set {min(unused)}. Write NAME=COMMIT."
        )


def _check_prompting(request: Request[D], dataset: Dataset) -> Request[D]:
    settings = request.settings
    request = check_template_kwargs(request, dataset.formatter, dataset.formats)
    if dataset.kind != "supervised" and settings.train_on_inputs:
        raise UsageError("--train_on_inputs can't take effect: in preference data, only the last answer is scored.")
    if dataset.formats == ["tokens"]:
        request = request.without(("system_prompt",), "the data is already tokens")
    if PAIR_FORMATS.isdisjoint(dataset.formats):
        request = request.without(("prompt_template",), "the data has no prompt and answer pairs")
    if dataset.is_plain_text:
        request = request.without(("system_prompt",), "the data is plain text")
        if settings.chat_template:
            console.notice("The data is plain text, so the chat template is only saved with the result.")
    return request


def check_template_kwargs(request: Request[D], formatter: Formatter, formats: Sequence[str] = ("pair",)) -> Request[D]:
    """`formats` are those of the data. A prompt that the user types counts as a pair."""
    use_chat_template = CHAT_FORMATS if formatter.prompt_template else CHAT_FORMATS | PAIR_FORMATS
    if not formatter.template or use_chat_template.isdisjoint(formats):
        return request.without(("chat_template_kwargs",), "no chat template is used")
    unused = [name for name in formatter.template_kwargs if not formatter.template.reads(name)]
    if unused:
        problem = f"the chat template has no variable `{unused[0]}`"
        if "chat_template_kwargs" in request.given:
            raise UsageError(f"--chat_template_kwargs can't take effect: {problem}.")
        console.notice(f"Part of chat_template_kwargs has no effect: {problem}.")
    return request
