"""The settings that say how rows are read and become tokens."""

import io
import json
from contextlib import suppress
from datetime import date
from typing import Literal

import yaml
from pydantic import field_validator
from pydantic_core import PydanticCustomError

from trainer.settings.fields import Role, SettingsGroup, flag

TEMPLATE_ROLES = Role.TEMPLATE | Role.PATH | Role.BESIDE_RECIPE | Role.BY_CONTENT | Role.SHAPES_PROMPT | Role.MODEL_TEXT


class PromptSettings(SettingsGroup):
    """Prompt format"""

    chat_template: str | None = flag(
        None,
        "chatml, the name of one of TRL's templates, a .jinja file, or template text.",
        "dataset_chat_template",
        roles=TEMPLATE_ROLES,
        replaces=("prompt_template",),
    )
    chat_template_kwargs: str | None = flag(
        None,
        'Variables for the chat template, as JSON: {"enable_thinking": false}.',
        roles=Role.PROMPT_FORMAT | Role.SHAPES_PROMPT | Role.MODEL_TEXT,
    )
    prompt_template: str | None = flag(
        None,
        "JSON file that turns pairs into plain prompts, in place of a chat.",
        roles=TEMPLATE_ROLES | Role.PROMPT_FORMAT,
        replaces=("chat_template",),
    )
    system_prompt: str | None = flag(
        None,
        "System message for the rows that have none.",
        roles=Role.PROMPT_FORMAT | Role.SHAPES_PROMPT | Role.MODEL_TEXT | Role.COMMON,
    )
    template_date: date | None = flag(
        None,
        "The date that templates see as today (unset: the run's first day).",
        roles=Role.CHOSEN | Role.PROMPT_FORMAT | Role.SHAPES_PROMPT,
    )
    max_pixels: int | None = flag(
        None,
        "Scale images down to at most this many pixels (unset: as the model's processor does).",
        "image_max_pixels",
        ge=1,
        roles=Role.PROMPT_FORMAT,
    )
    tool_schemas: str | None = flag(
        None, "The offered tools' definitions, as JSON.", free=True, roles=Role.RECORD_ONLY | Role.PER_ATTEMPT
    )
    tokenizer_revision: str | None = flag(
        None, "Branch, tag or commit of a hub tokenizer that isn't the model's.", roles=Role.PINNED | Role.SHAPES_PROMPT
    )
    noresize: bool = flag(False, "Refuse to grow the embeddings for added tokens.", free=True, roles=Role.SHAPES_PROMPT)

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _as_json(cls, given: object) -> str | None:
        """Normalize JSON, YAML or a dict to JSON text, so that stored settings can be compared."""
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            variables = _parse_json_or_yaml(given) if isinstance(given, str) else given
            if variables is None or variables == {}:
                return None
            if isinstance(variables, dict) and all(str(name).isidentifier() for name in variables):
                return json.dumps(variables, ensure_ascii=False, default=str)
        raise PydanticCustomError("mapping", "it should be a JSON object of names and values")


class DataSettings(PromptSettings):
    """Data"""

    data: tuple[str, ...] = flag(
        (),
        "Files, folders, globs or hub data sets.",
        "data_path",
        "dataset",
        roles=Role.BY_CONTENT | Role.PATH | Role.BESIDE_RECIPE | Role.COMMON,
        replaces=(
            "eval_data",
            "eval_split",
            "encoding",
            "sheet",
            "hidden_rows",
            "dataset_config",
            "dataset_split",
            "dataset_revision",
            "dataset_commits",
            "dataset_type",
            "data_weights",
        ),
    )
    dataset_config: str | None = flag(None, "Config of a hub data set.", "dataset_name")
    dataset_split: str | None = flag(
        None, "Split to read, such as train, test or all (unset: train; to score, test).", "split"
    )
    dataset_revision: str | None = flag(None, "Branch, tag or commit of a hub data set.", replaces=("dataset_commits",))
    dataset_commits: tuple[str, ...] = flag(
        (),
        "Commits of hub data sets, as NAME=COMMIT (unset: a run pins today's).",
        roles=Role.PINNED | Role.RECORD_ONLY,
    )
    encoding: str | None = flag(
        None, "Encoding of text files without a byte-order mark, such as cp1252 (unset: UTF-8)."
    )
    sheet: str | None = flag(None, "Sheet of an Excel workbook (unset: the only one with rows).", "sheet_name")
    hidden_rows: Literal["read", "skip"] | None = flag(
        None, "What to do with a workbook's hidden and filtered-out rows (unset: refuse them)."
    )
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None = flag(
        None, "Require one data format: text or hub (plain text), s2s (pairs), chat (conversations)."
    )
    columns: tuple[str, ...] = flag(
        (), "Other column names, as OURS=YOURS: prompt=query,completion=reply.", roles=Role.COMMON
    )
    prompt_columns: tuple[str, ...] = flag(
        (), "Columns that make the prompt; several become a JSON object.", roles=Role.COMMON | Role.PROMPT_FORMAT
    )
    completion_columns: tuple[str, ...] = flag(
        (), "Columns that make the answer; several become a JSON object.", roles=Role.COMMON | Role.PROMPT_FORMAT
    )
    image_columns: tuple[str, ...] = flag(
        (), "Columns that hold a row's images (unset: image or images).", roles=Role.PROMPT_FORMAT
    )
    image_folder: str | None = flag(
        None,
        "Another folder that rows may name images in, beside the data's own.",
        roles=Role.PATH | Role.BESIDE_RECIPE | Role.BY_CONTENT,
    )
    ignore_columns: tuple[str, ...] = flag((), "Columns to ignore, whatever their names suggest.")
    drop_rows: tuple[str, ...] = flag((), "Leave out the rows with any of these values, as COLUMN=VALUE: label=false.")
    answer_format: Literal["letter", "text", "index", "number"] | None = flag(
        None, "How multiple-choice answers name their option; index counts from 0, number from 1."
    )
    classes: bool = flag(True, "Notice answers that come from a short list or are JSON objects, and answer only so.")
    similar_labels: Literal["merge", "keep"] | None = flag(
        None, "Whether labels that differ only in case or spacing are one class."
    )
    max_length: int | None = flag(
        None,
        "Cut examples to this many tokens (unset: they stay whole, up to the model's limit).",
        "model_max_length",
        "max_seq_length",
        ge=2,
        roles=Role.CHOSEN | Role.PROMPT_FORMAT | Role.COMMON,
    )
    source_max_len: int | None = flag(
        None, "Most prompt tokens with dataset_type s2s; otherwise max_length.", ge=1, replaces=("max_length",)
    )
    target_max_len: int | None = flag(None, "Most answer tokens with dataset_type s2s.", ge=1)
    train_on_inputs: bool = flag(False, "Take the loss on prompts as well as answers.", "train_on_source")
    skip_bad_rows: bool = flag(False, "Skip and count the rows that can't be read.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except (LookupError, ValueError):
            raise PydanticCustomError("encoding", "it should be an encoding, such as utf-8, cp1251 or gbk") from None
        return name


def _parse_json_or_yaml(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return yaml.safe_load(text)
