"""From a model or an adapter to a GGUF file: merge, convert, quantize."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from trainer.errors import CommandError, UsageError
from trainer.export import converter_config, converter_weights, gguf_template, positions, projector, vocabulary
from trainer.export.llama_cpp import LlamaCpp, UnknownTokenizerError
from trainer.export.serving_format import ServingFormat
from trainer.export.weights import Weights
from trainer.inference.loaded_model import LoadedModel
from trainer.model import structure
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.saving import base_files
from trainer.runtime import console
from trainer.storage import files

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MAX_QUANTIZED_BYTES = 1.1  # Per weight, as in q8_0. Smaller types fall back to that for a small model's odd shapes.


@dataclass
class Conversion:
    tools: LlamaCpp
    model: LoadedModel
    weights: Weights
    serving: ServingFormat
    name: str
    quantization: str
    work: Path
    _hidden: frozenset[int] = frozenset()  # Added tokens that the converter must not see.

    def try_without_weights(self) -> None:
        """Find out in seconds what would fail after minutes."""
        rows = self.model.config.get_text_config().vocab_size
        if len(self.model.tokenizer) > rows and not self.model.stored.is_adapter:
            raise UsageError(
                f"The tokenizer has {len(self.model.tokenizer):,} tokens, and the model has rows for {rows:,}. "
                "Export with the tokenizer and the template that it was trained with."
            )
        base = self.weights.base
        choices = vocabulary.choices_to_hide(self.model.tokenizer)
        for hidden in choices:
            folder = self._write_description(
                base, base, self.work / "vocabulary", hidden, max(rows, self.weights.tokens)
            )
            try:
                self.tools.convert(folder, folder / "vocabulary.gguf", self.name, "--vocab-only", "--outtype=f16")
            except UnknownTokenizerError:
                if hidden == choices[-1]:
                    raise
            else:
                self._hidden = hidden
                return
            finally:
                shutil.rmtree(folder)

    def require_disk(self) -> None:
        """The check may convert the starting weights and the update too, beside the finished file."""
        unquantized = self._dtype.itemsize
        final = unquantized if self.quantization in FLOAT_TYPES else MAX_QUANTIZED_BYTES
        needed = 2 * (unquantized + final) * structure.parameter_count(load.meta_model(self.weights.base))
        if needed > (free := shutil.disk_usage(self.work).free):
            raise CommandError(
                f"The export needs {console.size(needed)} while it works, and the disk of --output_dir has "
                f"{console.size(free)} free. Free some space, or choose another --output_dir."
            )

    def write(self, weights: Weights, gguf: Path, mmproj: Path | None = None) -> None:
        if weights.adapter and weights.is_attached:
            console.say("Merging the adapter into its base.")
        source = weights.stored(self._dtype, self.work / "weights")
        console.say(f"Converting to GGUF, as {self.quantization}.")
        if mmproj and self.serving.images:
            projector.write(self.tools, source, self.serving.images, self.name, self.work / "vision", mmproj)
        unquantized = self.work / "unquantized.gguf"
        self._convert(source, weights.base, unquantized, self._dtype)
        vocabulary.mark_added(unquantized, self.model.tokenizer)
        metadata = self.serving.metadata() | positions.metadata(self.model)
        self.tools.quantize(unquantized, gguf, self.name, self.quantization, metadata)
        unquantized.unlink()

    def write_update(self, start: Weights, gguf: Path) -> None:
        """What training added to each weight, laid out as the export's."""
        update = self.weights.stored_update(start, self.work / "weights")
        self._convert(update, self.weights.base, gguf, torch.bfloat16)

    def _convert(self, source: ModelSource, base: ModelSource, gguf: Path, dtype: torch.dtype) -> None:
        folder = self._write_description(source, base, self.work / "model", self._hidden)
        converter_weights.link(source, folder)
        gguf_type = next(name for name in FLOAT_TYPES if FLOAT_TYPES[name] == dtype)
        self.tools.convert(folder, gguf, self.name, f"--outtype={gguf_type}")
        files.remove(folder)
        files.remove(self.work / "weights")

    @cached_property
    def _dtype(self) -> torch.dtype:
        """The type that the weights are rounded to, stochastically, before llama.cpp sees them.

        The converter rounds to the nearest value, which erases a small update. The quantizer does the opposite with
        fp32: many weights of a 16-bit base lie halfway between two levels, and the least update tips them a whole one.
        """
        if self.quantization in FLOAT_TYPES:
            return FLOAT_TYPES[self.quantization]
        return torch.float16 if load.stored_dtype(self.weights.base) == torch.float16 else torch.bfloat16

    def _write_description(
        self, source: ModelSource, base: ModelSource, folder: Path, hidden: frozenset[int], rows: int | None = None
    ) -> Path:
        """Write all that the converter reads but the weights."""
        folder.mkdir()
        tokenizer = self.model.tokenizer
        # First the config, since it may pick the tokenizer's class.
        files.write_json(folder / "config.json", converter_config.build(source, rows))
        base_files.copy_the_rest(folder, source)
        base_files.write_tokenizer(folder, tokenizer, base)
        if hidden:
            vocabulary.hide(folder, tokenizer, hidden)
        path = folder / "tokenizer_config.json"
        config = files.read_json(path) if path.exists() else {}
        added = vocabulary.added(tokenizer)
        config["added_tokens_decoder"] = {token: entry for token, entry in added.items() if token not in hidden}
        config["chat_template"] = gguf_template.text(self.serving)
        if not source.trust_remote_code:
            config.pop("auto_map", None)
        files.write_json(path, config)
        for template_file in folder.glob("chat_template.*"):
            template_file.unlink()
        return folder
