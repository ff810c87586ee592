"""From a model or an adapter to a GGUF file: merge, convert, quantize."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer import console, files
from trainer.errors import CommandError, UsageError
from trainer.model import base_files, load, structure
from trainer.model.source import WEIGHTS_INDEX, ModelSource
from trainer.run import merging
from trainer.scoring.subject import Subject
from trainer.serving import gguf_template
from trainer.serving.llama_cpp import LlamaCpp
from trainer.serving.target import Target
from trainer.settings.groups import ModelSettings

FLOAT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
FLOAT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
MOST_QUANTIZED_BYTES = 1.1  # A weight's, in q8_0. A small model's odd shapes keep much of it at that.


@dataclass(frozen=True)
class Conversion:
    tools: LlamaCpp
    subject: Subject
    target: Target
    name: str
    quantization: str
    work: Path

    @property
    def _origin(self) -> ModelSource:
        """Where the architecture comes from."""
        result = self.subject.result
        return self.subject.base if self.subject.base and result.is_adapter else result.source

    def try_without_weights(self) -> None:
        """Find out in seconds what would fail after minutes."""
        rows = self.subject.config.get_text_config().vocab_size
        if len(self.subject.tokenizer) > rows and not self.subject.result.is_adapter:
            raise UsageError(
                f"The tokenizer has {len(self.subject.tokenizer):,} tokens, and the model has rows for {rows:,}. "
                "Export with the tokenizer and the template that it was trained with."
            )
        folder = self._describe(self._origin, self.work / "trial")
        config = files.read_json(folder / "config.json")
        config.get("text_config", config)["vocab_size"] = max(rows, len(self.subject.tokenizer))
        files.write_json(folder / "config.json", config)
        self.tools.convert(folder, folder / "vocabulary.gguf", self.name, "--vocab-only", "--outtype=f16")
        shutil.rmtree(folder)

    def require_disk(self) -> None:
        stored = load.stored_dtype(self._origin).itemsize
        final = FLOAT_BYTES.get(self.quantization, MOST_QUANTIZED_BYTES)
        per_weight = stored * self.subject.result.is_adapter + FLOAT_BYTES[self._unquantized_type(self._origin)] + final
        needed, free = per_weight * structure.count(load.skeleton(self._origin)), shutil.disk_usage(self.work).free
        if needed > free:
            raise CommandError(
                f"The export needs {console.size(needed)} while it works, and the disk of --output_dir has "
                f"{console.size(free)} free. Free some space, or choose another --output_dir."
            )

    def merged(self, check: bool) -> ModelSource:
        result, settings = self.subject.result, self.subject.request.settings
        if not result.is_adapter:
            return result.source
        console.say("Merging the adapter into its base.")
        shared = {name: getattr(settings, name) for name in ("cache_dir", "trust_remote_code", "tokenizer")}
        access = ModelSettings(model=settings.base_model, **shared)
        merging.fold(result, self._origin, self.work / "merged", access, None, None if check else False)
        return ModelSource(str((self.work / "merged").absolute()), trust_remote_code=settings.trust_remote_code)

    def write(self, model: ModelSource, gguf: Path) -> None:
        folder, unquantized = self._describe(model, self.work / "model"), self.work / "unquantized.gguf"
        indexes = map(model.file, (WEIGHTS_INDEX, "pytorch_model.bin.index.json"))
        weights = model.weight_files() or model.pickled_weight_files()
        for path in [*weights, *(filter(None, indexes) if len(weights) > 1 else ())]:
            (folder / path.name).symlink_to(path)
        console.say(f"Converting to GGUF, as {self.quantization}.")
        self.tools.convert(folder, unquantized, self.name, f"--outtype={self._unquantized_type(model)}")
        self.tools.quantize(unquantized, gguf, self.name, self.quantization, self.target.metadata())
        unquantized.unlink()

    def _unquantized_type(self, model: ModelSource) -> str:
        return self.quantization if self.quantization in FLOAT_BYTES else FLOAT_TYPES[load.stored_dtype(model)]

    def _describe(self, model: ModelSource, folder: Path) -> Path:
        """Write all that the converter reads but the weights."""
        folder.mkdir()
        tokenizer = self.subject.tokenizer
        base_files.copy_the_rest(folder, model)
        base_files.write_tokenizer(folder, tokenizer, model)
        shutil.copyfile(str(model.file("config.json")), folder / "config.json")
        added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
        own: dict[str, Any] = {"added_tokens_decoder": {entry.pop("id"): entry for entry in added}}
        own["chat_template"] = gguf_template.text(self.target)
        for name, changes in (("config.json", {}), ("tokenizer_config.json", own)):
            content = (files.read_json(folder / name) if (folder / name).exists() else {}) | changes
            if not model.trust_remote_code:  # For some architectures the converter runs a model's code unasked.
                content.pop("auto_map", None)
            files.write_json(folder / name, content)
        return folder
