"""The settings that say how rows are read and become tokens."""

from datetime import date
from typing import Literal

from trainer.settings.fields import Group, flag


class DataSettings(Group):
    """Data"""

    data: tuple[str, ...] = flag((), "Files, folders, globs or hub data sets.", "data_path", "dataset")
    dataset_config: str | None = flag(None, "Config of a hub data set.", "dataset_name")
    dataset_split: str | None = flag(None, "Split of a hub or saved data set (unset: train).", "split")
    dataset_revision: str | None = flag(None, "Branch, tag or commit of a hub data set.")
    dataset_type: Literal["text", "s2s", "hub", "chat"] | None = flag(
        None, "Insist on one shape: text or hub (plain text), s2s (pairs), chat (conversations)."
    )
    columns: tuple[str, ...] = flag((), "Other column names, as OURS=YOURS: prompt=query,completion=reply.")
    chat_template: str | None = flag(
        None, "chatml, the name of one of TRL's templates, a .jinja file, or template text.", "dataset_chat_template"
    )
    prompt_template: str | None = flag(None, "JSON file that turns pairs into plain prompts, in place of a chat.")
    system_prompt: str | None = flag(None, "System message for the rows that have none.")
    template_date: date | None = flag(None, "The date that templates see as today (unset: the run's first day).")
    max_length: int | None = flag(
        None,
        "Most tokens in an example (unset: 2048, or the model's limit).",
        "model_max_length",
        "max_seq_length",
        ge=2,
    )
    source_max_len: int | None = flag(None, "Most prompt tokens with dataset_type s2s; otherwise max_length.", ge=1)
    target_max_len: int | None = flag(None, "Most answer tokens with dataset_type s2s.", ge=1)
    train_on_inputs: bool = flag(False, "Take the loss on prompts as well as answers.", "train_on_source")
    skip_bad_rows: bool = flag(False, "Count unreadable rows and go on.")
    noresize: bool = flag(False, "Refuse to grow the embeddings for added tokens.", free=True)
