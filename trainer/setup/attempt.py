"""What surrounds one attempt at a run: the other ranks, the folder's lock, and the record that it continues."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace

from trainer.distributed import machine as machines
from trainer.distributed import ranks as rank_groups
from trainer.distributed.ranks import Ranks
from trainer.errors import LostPeerError, Stopped, TrainingError, UsageError, first_line
from trainer.methods.registry import method_for
from trainer.model.loading.file_guard import ModelFileGuard
from trainer.run.checkpoints import Checkpoints
from trainer.run.folder import FORMAT_VERSION, RunFolder
from trainer.run.record import Record, dump_settings
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.request import Request
from trainer.setup import batch, resolve, resume
from trainer.storage import paths
from trainer.training import checks, final_save
from trainer.training.spec import RunSpec
from trainer.user_code import loading


@dataclass
class Attempt:
    original: Request[TrainSettings]
    ranks: Ranks
    earlier: Record | None  # Of the run to resume.
    replaceable: list[str]  # The results in `model_dir` that this run may replace.

    def request(self) -> Request[TrainSettings]:
        """With the choices that the run has already made."""
        request = self.original
        if self.earlier:
            request = resume.with_choices(request, self.earlier, self.ranks.size)
        if request.settings.fsdp and self.ranks.size == 1:
            console.notice("--fsdp is not needed: there is one worker, and nothing to shard.")
            request = request.changed(fsdp=None, fsdp_transformer_layer_cls_to_wrap=None)
        return request

    def record(self, spec: RunSpec) -> tuple[Record, ModelFileGuard]:
        """Return the record to continue, or a new one, and a watch on the base's files that it describes."""
        _require_same_tiling(self.ranks.gather(spec.plan.tile_above))
        resolve.require_host_memory(spec)
        if not self.earlier:
            resolve.require_room(spec, "micro_batch_tokens" in self.original.given)
        base_files = ModelFileGuard(spec.source)
        base_files.checksum = self.ranks.on_rank_0(spec.source.checksum)
        metric = spec.objective.main_metric
        record: Record = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "step": 0,
            "starts": [],
            "command": self.original.command,
            "recipe": self.original.recipe,
            "requested": dump_settings(self.original.settings),
            "steps": spec.sampler.steps,
            "steps_per_epoch": spec.sampler.steps_per_epoch,
            "settings": dump_settings(spec.settings),
            "main_metric": {
                "name": metric.name,
                "higher_is_better": metric.higher_is_better,
                "is_share": metric.is_share,
            },
            "model": {"name": spec.source.name, "revision": spec.source.commit, "checksum": base_files.checksum},
            "data": spec.dataset.record(),
            "plan": asdict(spec.plan),
        }
        if spec.parent:
            record["parent"] = self.ranks.on_rank_0(spec.parent.record)
        if other_models := spec.objective.context.models.identities():
            record["other_models"] = other_models
        if code := loading.checksums(spec.settings):
            record["code"] = code
        if self.earlier:
            record = _continued(self.earlier, record)
        if self.replaceable:
            record["model_dir_results"] = self.replaceable
        return record, base_files

    def reward_was_fixed(self, record: Record) -> bool:
        """No other code may change between attempts."""
        return self.earlier is not None and self.earlier.get("code") != record.get("code")


def _require_same_tiling(by_rank: list[int | None]) -> None:
    """The record holds one choice, so a rank that made another would resume on other bits."""
    if len(set(by_rank)) > 1:
        raise UsageError(
            "The workers differ in memory, so they would tile different micro-batches. "
            f"Give --tile_above {min(filter(None, by_rank), default=0)}."
        )


def _continued(earlier: Record, now: Record) -> Record:
    data = now["data"]
    differences = resume.compare_inputs(earlier, data, now["model"]["checksum"])
    differences += resume.compare_parent(earlier, now.get("parent"))
    for name, weights in now.get("other_models", {}).items():
        if earlier.get("other_models", {}).get(name, weights) != weights:
            differences.append(f"the weights of {name} have changed")
    if differences:
        raise resume.refusal(now["settings"]["output_dir"], differences)
    if earlier["data"]["held_out_checksum"] != data["held_out_checksum"]:
        for name in set(earlier.get("base_losses", {})) - {"trained"}:  # They were measured on other rows.
            del earlier["base_losses"][name]
    record = earlier | {
        "steps": now["steps"],
        "settings": now["settings"],
        "main_metric": now["main_metric"],
        "model": now["model"],
        "data": data,
        "plan": now["plan"],
    }
    if loading.changed(earlier.get("code", {}), now.get("code", {})):
        console.notice("The reward's code has changed since it failed. The steps so far keep the old code's rewards.")
        record["code"] = now["code"]
    return record


@contextmanager
def begin(request: Request[TrainSettings], folder: RunFolder, stop: StopRequest) -> Iterator[Attempt]:
    """Join the other ranks and lock the folder, for as long as the context lasts."""
    settings = request.settings
    device = machines.devices_for(settings)[0]
    machines.select(device)
    with (
        _explaining_failures(settings, folder),
        rank_groups.joined(device, settings.peer_timeout) as ranks,
        ExitStack() as held,
    ):
        stop.stop_marker = folder.stop_marker if ranks.size > 1 else None
        earlier, replaceable = ranks.on_rank_0(lambda: _claim(request, folder, ranks, held))
        if paths.MIRROR in os.environ:
            folder.path.mkdir(parents=True, exist_ok=True)
            ranks = replace(ranks, disks=tuple(ranks.gather(str(folder.path))))
        elif ranks.any(not folder.path.is_dir()):
            raise UsageError(
                f"Not every node sees {folder.path}. Put --output_dir in a bucket, or on a volume that they share."
            )
        try:
            yield Attempt(request, ranks, earlier, replaceable)
        except Exception:
            folder.require_held()  # A removed or moved folder can cause almost any error, so report that first.
            raise


def _claim(
    request: Request[TrainSettings], folder: RunFolder, ranks: Ranks, held: ExitStack
) -> tuple[Record | None, list[str]]:
    settings = request.settings
    folder.refuse_foreign_files()
    held.enter_context(folder.locked())
    record = None if settings.overwrite else folder.read(dump_settings(settings))
    earlier = record
    # A run that failed before any checkpoint has nothing to keep, so allow different settings.
    if (
        record
        and record["status"] == "failed"
        and not (record["step"] or Checkpoints(folder.checkpoints, ranks).steps())
    ):
        earlier = None
    if earlier:
        require_same_settings(request, earlier, ranks.size)
    final_save.claim_merged(settings, folder)
    return earlier, final_save.claim_model_dir(settings, folder, record)


def require_same_settings(request: Request[TrainSettings], record: Record, ranks: int) -> None:
    size = request.settings.global_batch_size or batch.implied_size(request.settings, ranks)
    resume.require_same_settings(request, record, size, ranks)


@contextmanager
def _explaining_failures(settings: TrainSettings, folder: RunFolder) -> Iterator[None]:
    began = time.time()
    try:
        yield
    except LostPeerError:
        with suppress(OSError):
            if folder.stop_marker.stat().st_mtime >= began - 1:
                raise Stopped("Another rank was stopped at once. The same command resumes.") from None
        raise
    except (RuntimeError, MemoryError) as error:
        if checks.is_out_of_memory(error):
            raise TrainingError(
                f"Out of memory ({first_line(error)[:160]}). Any checkpoint is kept, and the run goes on with a "
                "lower --micro_batch_tokens (in `grpo`, also --sampling_batch_size) or with --gradient_checkpointing. "
                "For a new run, also try a lower --max_length, "
                f"or {method_for(settings).ways_to_save_memory}. --dry_run shows the plan."
            ) from None
        if "does not have a deterministic implementation" in str(error):
            kernel = str(error).split()[0]
            raise UsageError(
                f"This model needs {kernel}, which is not deterministic. Give --deterministic false."
            ) from None
        raise
