"""Where a model comes from: a folder, or a hub repository pinned to one commit."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from trainer.errors import CommandError, UsageError, first_line
from trainer.model.loading import hub_files
from trainer.settings.groups.model import ModelSettings
from trainer.storage import files, paths, run_files

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
QUANTIZED_NAME = re.compile(r"[-_.](gptq|awq|gguf|mlx|exl\d|nvfp4|hqq|aqlm|quantized|w\d+a\d+|int\d|\d+-?bit).*", re.I)
# Weights in any format, a trainer's state, the files that describe one particular result, and data and logs.
NOT_SIDE_FILES = re.compile(
    r"\..*|.*\.(safetensors|bin|pth?|ckpt|pkl|npz|h5|msgpack|ot|onnx(_data)?|gguf|tflite|nemo|index\.json)"
    r"|README\.md|(tunecrate|adapter_config|trainer_state|quantize_config|hf_quant_config)\.json"
    r"|(run|\w*args|\w*results|\w*state)\.json|events\.out\..*"
    r"|.*\.(jsonl|ndjson|[ct]sv|parquet|arrow|xlsx?|gz|zst|bz2|xz|zip|tar|log|out|err|ipynb|hashes)"
)


@dataclass(frozen=True)
class ModelSource:
    name: str  # An absolute path, or a hub id.
    commit: str | None = None
    cache_dir: str | None = None
    trust_remote_code: bool = False
    offline: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    # Files

    def file(self, name: str) -> Path | None:
        """Return a file's path, downloading it if needed, or None if the model has no such file."""
        if not self.is_local:
            return hub_files.download(self.name, name, self.commit, self.cache_dir, self.offline)
        path = Path(self.name, name)
        return path if path.is_file() else None

    def weight_files(self) -> list[Path]:
        """Return the safetensors files. The list is empty for other formats."""
        return self._shards(WEIGHTS)

    def pickled_weight_files(self) -> list[Path]:
        shards = self._shards("pytorch_model.bin")
        if not shards:
            raise self._missing_file(WEIGHTS)
        return shards

    def _shards(self, name: str) -> list[Path]:
        if single := self.file(name):
            return [single]
        index = self.file(f"{name}.index.json")
        if not index:
            return []
        shards = []
        for shard_name in sorted(set(files.read_json(index)["weight_map"].values())):
            shard = self.file(shard_name)
            if not shard:
                raise self._missing_file(shard_name)
            shards.append(shard)
        return shards

    def _missing_file(self, name: str) -> CommandError:
        if self.offline:
            return CommandError(
                f"The cache lacks {name} of {self.name}, and the hub can't be reached. "
                f"Run `hf download {self.name}` where it can."
            )
        return UsageError(f"{self.name} lacks {name}. Copy or download the model again.")

    def side_files(self) -> dict[str, Path]:
        """The files beside the weights, by name. If the hub can't be reached, those in the cache."""
        located = {name: self.file(name) for name in self._side_names()}
        return {name: path for name, path in located.items() if path}

    def _side_names(self) -> list[str]:
        marker = self.file("config.json") or self.file("tokenizer_config.json")
        folder = marker.parent if marker else Path(self.name)
        present = (*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*"))
        names = {str(path.relative_to(folder)) for path in present if path.is_file()}
        if not (self.is_local or self.offline):
            names.update(hub_files.list_files(self.name, self.commit))
        beside_weights = (name for name in names if str(Path(name).parent) in (".", TEMPLATES))
        return sorted(name for name in beside_weights if not NOT_SIDE_FILES.fullmatch(name))

    def checksum(self) -> str | None:
        """Checksum a local model's files. Returns None for a hub model, which its commit identifies."""
        if not self.is_local:
            return None
        folder = Path(self.name)
        weights = self.weight_files() or sorted(folder.glob("pytorch_model*.bin"))
        return files.checksum(folder / "config.json", *weights)

    # Loading with transformers

    def config(self) -> "PretrainedConfig":
        from transformers import AutoConfig

        if not self.file("config.json"):
            raise UsageError(self._why_no_config())
        with self.loading("config"):
            return AutoConfig.from_pretrained(self.name, **self._loading_options())

    def _why_no_config(self) -> str:
        if self.file("adapter_config.json"):
            return f"{self.name} is an adapter, not a base. Fold it into its own with `tunecrate merge` first."
        if self.is_local and any(Path(self.name).glob("*.gguf")):
            return f"{self.name} is in GGUF, which only servers load. Give {original_of(self)}."
        if self.file(run_files.RECORD):
            return f"{self.name} has no config.json. Its result is in {self.name}/model."
        return f"{self.name} has no config.json. Give a transformers model."

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        with self.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._loading_options())
        has_vocabulary = len(tokenizer) > len(tokenizer.get_added_vocab()) + 1
        if not has_vocabulary or not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(f"{self.name} has no tokenizer that `tokenizers` can run. Give one with --tokenizer.")
        # A multimodal checkpoint may keep its template only in the processor's file.
        uses_processor_template = not tokenizer.chat_template and "chat_template.json" in self._side_names()
        if uses_processor_template and (path := self.file("chat_template.json")):
            with self.loading("chat template"):
                tokenizer.chat_template = files.read_json(path)["chat_template"]
        tokenizer.source = self  # So that a result can start from these files.
        return tokenizer

    def _loading_options(self) -> dict[str, str | bool | None]:
        return {
            "revision": self.commit,
            "cache_dir": self.cache_dir,
            "local_files_only": self.offline,
            "trust_remote_code": self.trust_remote_code,
        }

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Turn a library's error in loading this part of the model into one that names the model and the fix."""
        from safetensors import SafetensorError

        try:
            yield
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{self.name} brings its own code. If you trust it, add --trust_remote_code."
                ) from None
            message = f"Can't load the {part} of {self.name}: {first_line(error).rstrip('.')}."
            is_transient = isinstance(error, OSError) and (not self.is_local or error.errno)
            if is_transient:
                raise CommandError(message) from None
            if part == "tokenizer":
                message += " Name another with --tokenizer."
            raise UsageError(message) from None


def locate(name: str, settings: ModelSettings, revision: str | None = None, marker: str = "config.json") -> ModelSource:
    """Find a local or hub model, and pin its commit. `marker` is a small file to download to learn that commit."""
    cache_dir = str(Path(settings.cache_dir, "hub")) if settings.cache_dir else None
    if path := local_folder(name):
        if revision:
            raise UsageError(f"--revision can't take effect: {path} is a folder, not a hub model.")
        return ModelSource(str(path), None, cache_dir, settings.trust_remote_code)
    if name.lower().endswith(".gguf"):
        raise UsageError(
            f"{name} is in GGUF, which only servers load. Give its 16-bit original, in transformers' format."
        )
    if not HUB_ID.fullmatch(name) or paths.find_input(name):
        raise UsageError(f"'{name}' is neither a folder nor a hub id. Check the path, and that its volume is mounted.")
    offline = hub_files.is_only_in_cache(name, marker, revision, cache_dir)
    if not hub_files.is_commit(revision):
        revision = _commit_of(ModelSource(name, revision, cache_dir, offline=offline), marker)
    return ModelSource(name, revision, cache_dir, settings.trust_remote_code, offline)


def _commit_of(unpinned: ModelSource, marker: str) -> str:
    for name in dict.fromkeys((marker, "config.json", "adapter_config.json")):
        if path := unpinned.file(name):
            return path.parent.name  # The cache has a folder for each commit.
    message = f"{unpinned.name} has no {marker}, so it isn't in transformers' format."
    if QUANTIZED_NAME.search(unpinned.name):
        message += f" Give {original_of(unpinned)}."
    raise UsageError(message)


def local_folder(name: str) -> Path | None:
    path = paths.find_input(name) or paths.outputs() / name
    if name.startswith("outputs/") and not os.path.isdir(path):  # noqa: PTH112 (the manual's names work in the image)
        path = paths.outputs() / name.removeprefix("outputs/")
    return Path(os.path.abspath(path)) if os.path.isdir(path) else None  # noqa: PTH100, PTH112


def original_of(source: ModelSource) -> str:
    """For a message: the model that a quantized one was made from, by its model card, its config or its name."""
    for base in _declared_bases(source):
        if isinstance(base, str) and "/" in base and HUB_ID.fullmatch(base) and not QUANTIZED_NAME.search(base):
            return f"its 16-bit original, {base}"
    name = Path(source.name).name if source.is_local else source.name
    guess = QUANTIZED_NAME.sub("", name)
    if guess != name:
        return f"its 16-bit original, probably {guess}"
    return "its 16-bit original"


def _declared_bases(source: ModelSource) -> list[object]:
    bases: list[object] = []
    with suppress(CommandError, OSError, ValueError, IndexError, AttributeError, yaml.YAMLError):
        if card := source.file("README.md"):
            front_matter = yaml.safe_load(card.read_text("utf-8").split("---")[1])
            declared = front_matter.get("base_model")
            bases += declared if isinstance(declared, list) else [declared]
    with suppress(CommandError, OSError, ValueError, AttributeError):
        if config := source.file("config.json"):
            bases.append(files.read_json(config).get("_name_or_path"))
    return bases
