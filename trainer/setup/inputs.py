"""Prepare a run's tokenizer and data. `preview` needs no more than this."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from typing import TypeVar

import numpy as np
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.agents import toolbox
from trainer.data import preparation
from trainer.data.dataset import DataError, Dataset
from trainer.data.dataset_record import READER_VERSION
from trainer.data.images.processor import ImageProcessor
from trainer.data.readers import sources
from trainer.data.store.kinds import DataKind
from trainer.data.templates import tokenizer_setup
from trainer.errors import UsageError
from trainer.model import structure
from trainer.model.loading import source as model_sources
from trainer.model.loading.source import ModelSource
from trainer.run import kept_data
from trainer.run.folder import RunFolder
from trainer.run.parent import Parent
from trainer.run.record import Record
from trainer.runtime import console
from trainer.settings import locations, rules
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.model import ModelSettings
from trainer.settings.legacy import Legacy
from trainer.settings.request import Request
from trainer.setup import data_flags, lineage, new_tokens, tools, vision
from trainer.storage import paths
from trainer.user_code import loading

T = TypeVar("T", bound=TrainSettings)
D = TypeVar("D", bound=DataSettings)


def with_absolute_paths(request: Request[T]) -> Request[T]:
    """Make the settings' paths absolute, so that the run's record works from any working directory."""
    settings = request.settings
    request = request.changed(data=sources.absolute(settings.data), eval_data=sources.absolute(settings.eval_data))
    values = dict(settings)
    for name in locations.MODELS:
        given = values.get(name)
        is_remote = values.get(f"{name}_endpoint")
        if given and not is_remote and (folder := model_sources.local_folder(given)):
            request = request.changed(**{name: str(folder)})
    for name in ("chat_template", "prompt_template", "image_folder"):
        given = getattr(settings, name)
        if given and given != "chatml" and (path := paths.find_input(given)):
            request = request.changed(**{name: str(path.absolute())})
    return request.changed(**loading.absolute(settings))


def fit_length(request: Request[D], config: PretrainedConfig) -> Request[D]:
    """Drop a recipe's or an inherited `max_length` that is past the model's learned positions."""
    limit = structure.position_limit(config)
    is_too_long = limit and (request.settings.max_length or 0) > limit and not structure.is_rotary(config)
    if is_too_long and "max_length" not in request.typed:
        return request.without(("max_length",), f"the model has {limit} positions")
    return request


def with_template_date(request: Request[D]) -> Request[D]:
    return request.changed(template_date=request.settings.template_date or date.today())


def prepare_data(
    request: Request[T],
    source: ModelSource,
    parent: Parent | None,
    kind: DataKind | None,
    earlier: Record | None = None,
) -> tuple[Request[T], Dataset, list[int]]:
    """Tokenize the data as `kind`, or else as whatever it is. Also return the embedding rows of added tokens."""
    config = source.config()
    request = with_template_date(fit_length(request, config))
    request, tokenizer, knows_chatml = _tokenizer(request, parent.tokenizer_source if parent else source)
    new_tokens.add(tokenizer, request.settings.add_tokens, config)
    request = tools.offered(request, toolbox.of(request.settings), tokenizer)
    request, images = vision.processor_for(request, source, config, tokenizer)
    dataset = _tokenize(request, tokenizer, images, config, kind)
    request = data_flags.check_use(request, dataset)
    request = request.changed(dataset_commits=data_flags.hub_commits(dataset))
    if dataset.is_plain_text:
        request = request.without(("eval_samples",), "the data is plain text")
    request = _hold_out(request, dataset, parent.result.source if parent else source, earlier)
    check_positions(dataset.longest, config)
    return request, dataset, _new_embedding_rows(request.settings, tokenizer, config, knows_chatml)


def _tokenize(
    request: Request[T],
    tokenizer: PreTrainedTokenizerBase,
    images: ImageProcessor | None,
    config: PretrainedConfig,
    kind: DataKind | None,
) -> Dataset:
    settings = request.settings
    prepare = partial(preparation.prepare, kind=kind) if kind else preparation.prepare_any
    return prepare(
        tokenizer,
        settings,
        settings.cache_dir,
        eval_data=settings.eval_data,
        eval_split=settings.eval_split,
        keeps_originals=bool(settings.val_set_size or settings.eval_data or request.command == "train"),
        position_limit=structure.position_limit(config),
        images=images,
    )


def _new_embedding_rows(
    settings: TrainSettings, tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig, knows_chatml: bool
) -> list[int]:
    rows = set(range(config.get_text_config().vocab_size, len(tokenizer)))
    if rows and settings.noresize:
        raise UsageError(f"The tokenizer has {len(rows)} new tokens, and --noresize forbids adding them.")
    if _uses_chatml(tokenizer) and not knows_chatml:
        added = tokenizer.get_added_vocab()
        rows.update(added[token] for token in tokenizer_setup.CHATML_TOKENS if token in added)
    return sorted(rows)


def _tokenizer(request: Request[T], model: ModelSource) -> tuple[Request[T], PreTrainedTokenizerBase, bool]:
    """Load it, with the run's chat template. Also say whether the model has been trained on ChatML."""
    settings = request.settings
    if settings.tokenizer in (None, settings.model):
        request = request.without(("tokenizer_revision",), "the tokenizer is the model's")
        tokenizer = model.tokenizer()
        knows_chatml = _uses_chatml(tokenizer)
    else:
        source = locate_tokenizer(str(settings.tokenizer), settings, settings.tokenizer_revision)
        request = request.changed(tokenizer_revision=source.commit)
        tokenizer = source.tokenizer()
        knows_chatml = False
    if settings.chat_template:
        tokenizer_setup.set_template(tokenizer, settings.chat_template)
    return with_saved_defaults(request, tokenizer), tokenizer, knows_chatml


def _hold_out(request: Request[T], dataset: Dataset, model: ModelSource, earlier: Record | None) -> Request[T]:
    settings = request.settings
    if settings.val_set_size >= max(2, len(dataset.train) / 2) and "val_set_size" in request.from_recipe:
        console.notice(
            f"The recipe would hold out {settings.val_set_size:g} of {len(dataset.train)} examples; holding out 10%."
        )
        request = request.changed(val_set_size=0.1)
    # A resumed run has its own list, so its split doesn't depend on what has become of its parents.
    kept = kept_data.trained_prompts(RunFolder(str(settings.output_dir)), earlier) if earlier else None
    dataset.seen_prompts = lineage.seen_by(model, dataset, settings.cache_dir) if kept is None else kept
    if size := request.settings.val_set_size:
        dataset.hold_out(size, settings.seed, by_position=settings.keeps(Legacy.SPLIT_BY_POSITION))
    return request


def check_held_out(request: Request[T], dataset: Dataset, earlier: Record | None) -> Request[T]:
    """Refuse a held-out set that can't say how the model does on new rows, and the settings that lack one."""
    settings = request.settings
    if not (earlier or settings.keeps(Legacy.SPLIT_BY_POSITION)):
        _require_new_prompts(settings, dataset)
    if len(dataset.held_out) or settings.do_eval is False:
        return request
    used_by_eval_prompt = ("eval_steps", "eval_on_start") if settings.eval_prompt else ()
    names = [name for name in ("do_eval", *rules.NEEDS_HELD_OUT) if name not in used_by_eval_prompt]
    return request.without(names, "nothing is held out (give --val_set_size or --eval_data)")


def _require_new_prompts(settings: TrainSettings, dataset: Dataset) -> None:
    if settings.val_set_size and not len(dataset.held_out):
        cause = "they all have the same prompt"
        if np.isin(dataset.train.prompt_hashes, dataset.seen_prompts).any():
            cause = f"{settings.model} has trained on them, or on a file of this name"
        raise UsageError(
            f"None of the examples can be held out: {cause}. Give other rows as --eval_data, or --val_set_size 0."
        )
    if count := int(np.isin(dataset.held_out.prompt_hashes, dataset.seen_prompts).sum()):
        console.notice(f"{settings.model} has trained on {count:,} of the prompts in --eval_data.")


def with_saved_defaults(request: Request[D], tokenizer: PreTrainedTokenizerBase) -> Request[D]:
    """Take the system prompt and the variables that an earlier run saved in the template, if no flag sets them."""
    saved = tokenizer_setup.saved_defaults(tokenizer)
    variables = json.dumps(saved.variables, ensure_ascii=False) if saved.variables else None
    defaults = {"system_prompt": saved.system, "chat_template_kwargs": variables}
    return request.with_defaults(**{name: value for name, value in defaults.items() if value})


def locate_tokenizer(name: str, access: ModelSettings, revision: str | None) -> ModelSource:
    if revision and (folder := model_sources.local_folder(name)):
        raise UsageError(f"--tokenizer_revision can't take effect: {folder} is a folder, not a hub repository.")
    return model_sources.locate(name, access, revision, marker="tokenizer_config.json")


@contextmanager
def explaining_older_reader(record: Record | None) -> Iterator[None]:
    """Add advice to a data error if the run was started by a release that read data differently."""
    try:
        yield
    except DataError as error:
        if not record or record["data"].get("reader", 1) == READER_VERSION:
            raise
        raise UsageError(
            f"{error}\nThe run was started by a release that read data differently. Unless the data has changed, only "
            "that release can continue it. Otherwise choose another --output_dir, or start again with --overwrite."
        ) from None


def check_positions(longest: int, config: PretrainedConfig) -> None:
    """Check lengths against the model's limit: an error with learned positions, only a note with RoPE."""
    limit = structure.position_limit(config)
    if limit and longest > limit:
        problem = f"The longest example has {longest} tokens, and the model was made for {limit}."
        if not structure.is_rotary(config):
            raise UsageError(f"{problem} Give --max_length {limit}.")
        console.notice(problem)


def _uses_chatml(tokenizer: PreTrainedTokenizerBase) -> bool:
    return any(
        tokenizer_setup.CHATML_TOKENS[1] in text for text in tokenizer_setup.template_sources(tokenizer).values()
    )
