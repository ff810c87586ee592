"""A model, an adapter or a run's result, opened for use. `eval`, `chat` and `export` share it."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.data.answer_format import AnswerFormat
from trainer.data.dataset_record import PromptColumns
from trainer.data.images.processor import ImageProcessor
from trainer.distributed.machine import Machine
from trainer.errors import UsageError
from trainer.model.layers import fused, last_block
from trainer.model.loading import load
from trainer.model.loading.file_guard import ModelFileGuard
from trainer.model.loading.source import ModelSource
from trainer.model.loading.towers import Kept
from trainer.model.lora import adapters
from trainer.model.runner import ModelRunner
from trainer.model.self_tests import kernel_choice, probe
from trainer.model.vision.inputs import Vision
from trainer.run import results
from trainer.run.folder import RunFolder
from trainer.run.parent import Parent
from trainer.run.results import StoredModel
from trainer.runtime import console
from trainer.settings.groups.model import ComputeSettings, ModelSettings


@dataclass(frozen=True)
class LoadedModel:
    """Its config and tokenizer are in memory. Weights are loaded on request, so that one set at a time need fit."""

    stored: StoredModel
    base: ModelSource | None  # An adapter always has one. Full weights have one only to be compared with it.
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    continues_text: bool  # It takes text as it is: it was trained on plain text, or has no prompt format at all.
    may_resize: bool  # The embeddings may grow to fit the tokenizer.
    images: ImageProcessor | None
    cache_dir: str | None

    @property
    def sources(self) -> list[ModelSource]:
        return [self.stored.source, self.base] if self.base else [self.stored.source]

    @property
    def run_folder(self) -> RunFolder:
        """It exists only if `stored` has a record."""
        return RunFolder(Path(self.stored.source.name).parent)

    def answers(self, uses_classes: bool) -> AnswerFormat | None:
        """The form that its answers had in training, if they had one."""
        return self.stored.provenance.get("answers") if uses_classes else None

    def prompt_columns(self) -> PromptColumns | None:
        return self.stored.provenance.get("prompt_sources")

    def watch_files(self) -> list[ModelFileGuard]:
        """Call it before loading weights."""
        return [ModelFileGuard(source) for source in self.sources]

    def load_runner(self, machine: Machine, compute: ComputeSettings) -> ModelRunner:
        """The trained model: its full weights, or its base with the adapter attached."""
        if not self.stored.is_adapter:
            return self._load(self.stored.source, None, machine, compute)
        assert self.base
        return self._load(self.base, self.stored.source, machine, compute)

    def load_base_runner(self, machine: Machine, compute: ComputeSettings) -> ModelRunner:
        assert self.base
        return self._load(self.base, None, machine, compute)

    def parent_adapter(self, access: ModelSettings) -> "LoadedModel | None":
        """The adapter that this one was initialized from, if it trained on preference data or on rewards.

        Raises `UsageError` if that adapter is gone or has changed.
        """
        record = self.stored.record
        if not (record and record["data"].get("feedback") and "parent" in record and self.stored.is_adapter):
            return None
        parent = results.find(record["parent"]["name"], access)
        if Parent(parent, parent.source).record()["weights_sha256"] != record["parent"]["weights_sha256"]:
            raise UsageError("Its weights have changed.")
        return replace(self, stored=parent) if parent.is_adapter else None

    def _load(
        self, source: ModelSource, adapter: ModelSource | None, machine: Machine, compute: ComputeSettings
    ) -> ModelRunner:
        load.checked_config(source)
        kept: Kept = "vision" if self.images and adapter and adapters.changes_vision(adapter, source) else "none"
        quantizes_experts = self.stored.quantizes_experts
        model = load.load(source, machine.dtype, machine.device, compute.quantize, quantizes_experts, kept=kept)
        if adapter:
            weights = adapters.read_weights(adapter)
            adapters.fit_vocabulary(model, weights, len(self.tokenizer))
            self._fit_tokenizer(model, source)
            adapters.attach_stored(model, adapter, weights, fused=True)
        else:
            self._fit_tokenizer(model, source)
        fused.replace_layers(model)
        last_block.skip_unread_tokens(model)
        kernel_choice.choose_for_inference(model, machine.device, machine.dtype)
        path = probe.choose_forward_path(model, compute, machine.device, machine.dtype, strict=True)
        if kernel_choice.choose_decoding(path, None, machine, strict=False, gather=kernel_choice.on_one_rank):
            path = replace(path, fused_decoding=True)
        runner = ModelRunner(model, path, machine.device, machine.dtype)
        if self.images:
            runner.vision = Vision(model, source, self.images, machine, self.cache_dir)
        return runner.eval()

    def _fit_tokenizer(self, model: PreTrainedModel, source: ModelSource) -> None:
        if len(self.tokenizer) <= model.get_input_embeddings().weight.shape[0]:
            return
        if not self.may_resize:
            raise UsageError(
                "The tokenizer has more tokens than the model has rows, and --noresize forbids adding them."
            )
        console.notice(f"{source.name} has never seen some of the tokenizer's tokens; they get average embeddings.")
        load.grow_vocabulary(model, len(self.tokenizer))
