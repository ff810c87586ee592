"""Decide whether a command may continue a run, and which of the run's earlier choices it repeats."""

import shlex
from pathlib import Path
from typing import Any

from trainer.data.dataset_record import DataRecord, SourceRecord
from trainer.errors import UsageError
from trainer.run import upgrade
from trainer.run.record import ParentRecord, Record, dump_settings, has_held_out, settings_of
from trainer.runtime import console
from trainer.settings import arguments
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.fields import Role, info_of
from trainer.settings.legacy import Legacy
from trainer.settings.request import Request
from trainer.user_code import loading

LENGTH = ("num_train_epochs", "max_steps")
OF_THE_PARENT = ("model", "revision", "tokenizer", "tokenizer_revision", "adapter_base", "output_dir", "model_dir")


def refusal(folder: str | None, differences: list[str]) -> UsageError:
    return UsageError(
        f"{folder} holds a run that differs from this command: {'; '.join(differences)}. Nothing was changed. "
        "Undo that to resume, choose another --output_dir, or start again with --overwrite."
    )


def require_same_settings(request: Request[TrainSettings], record: Record, batch: int, ranks: int) -> None:
    """`batch` is the request's global batch size on the current ranks."""
    differences = _compare_settings(request, record, batch, ranks)
    if not differences:
        return
    only_length = all(difference.startswith(LENGTH) for difference in differences)
    if only_length and (command := _command_for_more(request, record)):
        reason = "its learning-rate schedule has ended"
        if record.get("stopped_early"):
            reason = "its held-out score had stopped improving"
        raise UsageError(
            f"{request.settings.output_dir} has finished, and {reason}, so it can't be made "
            f"longer. Nothing was changed. To train on from its result:\n  {command}"
        )
    raise refusal(request.settings.output_dir, differences)


def _compare_settings(request: Request[TrainSettings], record: Record, batch: int, ranks: int) -> list[str]:
    settings = request.with_defaults(**upgrade.former_defaults(record)).settings
    recorded = settings_of(record)
    fields = type(settings).model_fields
    if fields.keys() != type(recorded).model_fields.keys():  # `sft`, `lora` and `int8` differ only in their defaults.
        return [f"the command was {record['command']}"]
    now = dump_settings(settings)
    requested = dump_settings(settings_of(record, "requested"))
    resolved = dump_settings(recorded)
    watched = [name for name in now if not info_of(fields[name]).free]
    if recorded.evaluation_decides:
        watched += settings.having(Role.PICKS_BEST)
    exempt = _may_change(settings, record, batch, ranks)
    differences = []
    for name in watched:
        # Also compare redacted values: passwords in URLs, and secrets masked by version 1.0, can't be restored.
        spellings = {str(now[name]), str(console.fit_for_json(now[name]))}
        if name not in exempt and spellings.isdisjoint({str(requested[name]), str(resolved[name])}):
            differences.append(console.was_and_is(name, resolved[name], now[name]))
    return differences + _compare_code(settings, record, resolved, now)


def _may_change(settings: TrainSettings, record: Record, batch: int, ranks: int) -> set[str]:
    recorded = settings_of(record)
    names = set(settings.having(Role.BY_CONTENT))
    if record["model"]["checksum"] and str(settings.model).startswith("/"):  # A local model's files are compared.
        names.add("model")
    if not (has_held_out(record) or settings.eval_data):  # They had no effect, and were dropped.
        names.update(settings.having(Role.NEEDS_HELD_OUT))
    if batch == recorded.global_batch_size:
        names.update(settings.having(Role.BATCH))
        if ranks == record["starts"][0]["hardware"]["ranks"] or recorded.elastic:
            names.remove("per_device_train_batch_size")
    if any(attempt.get("out_of_memory") for attempt in record["starts"]):
        names.update(("micro_batch_tokens", "sampling_batch_size", "tile_above"))
    return names


def _compare_code(settings: TrainSettings, record: Record, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    checksums = loading.checksums(settings)
    recorded = record.get("code", {})
    if record["starts"][-1].get("failed_reward") and loading.may_be_a_fix(before["reward"], now["reward"]):
        # The function has to be fixed for the run to go on.
        recorded = recorded | {
            name: checksums[name] for name in ("reward", "environment") if name in recorded and name in checksums
        }
    differences = []
    for name in loading.changed(recorded, checksums):
        if before[name] == now[name]:
            differences.append(f"the code in {console.setting_as_text(now[name], 400)} has changed")
        else:
            differences.append(console.was_and_is(name, before[name], now[name]))
    return differences


def with_choices(request: Request[TrainSettings], record: Record, ranks: int) -> Request[TrainSettings]:
    """Repeat what the first attempt chose, where the request leaves it unset."""
    settings = request.settings
    earlier = settings_of(record)
    unset = [name for name in settings.having(Role.CHOSEN) if getattr(settings, name) is None]
    choices = {name: getattr(earlier, name) for name in (*unset, *settings.having(Role.PINNED))}
    if settings.tokenizer != earlier.tokenizer:  # The pinned commit belongs to the old tokenizer's repository.
        del choices["tokenizer_revision"]
    for name in ("bf16", "fp16"):
        if "gpus" not in record["starts"][-1]["hardware"] and record["requested"].get(name) is None:
            choices.pop(name, None)  # fp32 was only a CPU's default. A GPU would lose its speed with it.
    recomputation_is_unset = settings.recompute_layers is None and settings.gradient_checkpointing is None
    if recomputation_is_unset and earlier.keeps(Legacy.FIRST_ATTENTION):  # It takes more memory than the plan counts.
        choices["recompute_layers"] = earlier.recompute_layers
    if ranks != record["starts"][0]["hardware"]["ranks"] and settings.global_batch_size and not earlier.elastic:
        choices |= {
            "gradient_accumulation_steps": None,
            "per_device_train_batch_size": earlier.per_device_train_batch_size,
        }
    return request.with_defaults(**upgrade.former_defaults(record)).changed(**choices)


def compare_inputs(record: Record, data: DataRecord, model_checksum: str | None) -> list[str]:
    before = record["data"]
    differences = compare_sources(before["sources"], data["sources"])
    same_tokens = before["tokens_checksum"] == data["tokens_checksum"]
    old = {source["checksum"] for source in before["sources"]}
    new = {source["checksum"] for source in data["sources"]}
    # A newer reader may also take more or fewer of a folder's files.
    same_files = not differences or (len(old) != len(new) and bool(old & new))
    if before.get("reader", 1) != data.get("reader", 1) and same_files and not same_tokens:
        differences = [
            "this release reads the data differently from the one that started the run (unless the tokenizer or a "
            "template has changed), so only that release can continue it"
        ]
    elif not differences and not same_tokens and before.get("images_checksum") != data.get("images_checksum"):
        differences.append("an image of the data has changed")
    elif not differences and not same_tokens:
        differences.append(
            "the same data gives other tokens, so the tokenizer, chat_template or prompt_template has changed"
        )
    if settings_of(record).evaluation_decides and before["held_out_checksum"] != data["held_out_checksum"]:
        differences.append("eval_data, which picks the best model, has changed")
    if not differences and data.get("answers_checksum") not in (None, before.get("answers_checksum")):
        differences.append("the teacher's answers in the run are lost, and it now gives others")
    if record["model"]["checksum"] != model_checksum:
        differences.append(f"the model's files are not those of {record['model']['name']} as the run began")
    return differences


def compare_parent(record: Record, parent: ParentRecord | None) -> list[str]:
    before = record.get("parent")
    if (before and before["weights_sha256"]) == (parent and parent["weights_sha256"]):
        return []
    return [f"it was initialized from the weights that {before['name']} had then" if before else "it had no parent"]


def compare_sources(before: list[SourceRecord], now: list[SourceRecord]) -> list[str]:
    if len(before) != len(now):
        return [f"the data had {len(before)} source(s) and has {len(now)}"]
    pairs = zip(before, now, strict=True)
    return [f"the data in {new['name']} has changed" for old, new in pairs if old["checksum"] != new["checksum"]]


def _command_for_more(request: Request[TrainSettings], record: Record) -> str | None:
    """If the request asks a finished run to be longer, return the command that trains on from its result."""
    settings = request.settings
    earlier = settings_of(record)
    steps_per_epoch = record.get("steps_per_epoch")
    done: float
    if settings.max_steps:
        name = "max_steps"
        done = record["steps"]
    else:
        name = "num_train_epochs"
        done = record["steps"] / steps_per_epoch if earlier.max_steps and steps_per_epoch else earlier.num_train_epochs
    more = round(getattr(settings, name) - done, 3)
    if record["status"] != "finished" or more <= 0:
        return None
    folder = Path(str(settings.output_dir))
    flags = {
        "model": folder,
        name: f"{more:g}",
        "output_dir": folder.with_name(f"{folder.absolute().name}-continued") if folder.name else "continued",
    }
    typed = arguments.split(request.argv[0], list(request.argv[1:])) if request.argv else {}
    flags |= {key: value for key, value in typed.items() if key not in (*OF_THE_PARENT, *LENGTH)}
    return "tunecrate " + shlex.join(arguments.as_words(request.command, flags))
