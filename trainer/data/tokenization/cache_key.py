"""The key of a token cache entry: a hash of everything that decides its content."""

from importlib.metadata import version
from typing import TYPE_CHECKING

from trainer.data.dataset_record import READER_VERSION
from trainer.data.readers.sources import Source
from trainer.data.store import cache
from trainer.data.templates import tokenizer_setup
from trainer.data.tokenization.cache_entry import EntrySpec
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy
from trainer.storage import files, paths

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LIBRARIES = ("transformers", "tokenizers", "openpyxl")
# These change no token, or the key has what they resolve to.
SETTINGS_LEFT_OUT = {
    "data",
    "dataset_config",
    "dataset_split",
    "dataset_revision",
    "dataset_commits",
    "tokenizer_revision",
    "chat_template",
    "noresize",
    "template_date",
}


def of(spec: EntrySpec, tokenizer: "PreTrainedTokenizerBase") -> str:
    settings = spec.settings
    templates = tokenizer_setup.template_sources(tokenizer)
    prints_date = any("strftime_now" in source for source in templates.values())
    return files.fingerprint(
        {
            "code": [READER_VERSION, cache.code_version(), *map(version, LIBRARIES)],
            "kind": spec.kind,
            "train_sources": [_identity(source) for source in spec.train_sources],
            "eval_sources": [_identity(source) for source in spec.eval_sources],
            "uses_validation_rows": spec.uses_validation_rows,
            "keeps_originals": spec.keeps_originals,
            "position_limit": None if settings.max_length else spec.position_limit,
            "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, templates],
            "settings": settings.model_dump(mode="json", include=set(DataSettings.model_fields) - SETTINGS_LEFT_OUT),
            "legacy": [settings.keeps(Legacy.SPACE_IN_PROMPT), settings.keeps(Legacy.FIRST_READER)],
            "images": spec.images and [spec.images.identity, _image_folders(spec)],
            "has_chat_template_flag": bool(settings.chat_template),
            "date": str(settings.template_date) if prints_date else None,
        }
    )


def _image_folders(spec: EntrySpec) -> list[str]:
    """A relative name means other images in another working directory."""
    folders = [folder for source in spec.train_sources + spec.eval_sources for folder in source.image_folders]
    if spec.settings.image_folder:
        folders.append(paths.find_input(spec.settings.image_folder))
    return [str(folder.resolve()) for folder in folders if folder]


def _identity(source: Source) -> list[object]:
    """The name counts too, because the stored counts cite it."""
    return [source.name, source.checksum, source.sheet, sorted(map(str, source.wanted))]
