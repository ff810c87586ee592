"""Find a run's model and prepare its data. `preview` needs no more than this."""

from datetime import date
from typing import Any, TypeVar

from trainer import console, places
from trainer.data import dataset as datasets
from trainer.data import sources
from trainer.data import tokenizer as tokenizers
from trainer.data.dataset import Dataset
from trainer.errors import UsageError
from trainer.model import source as model_sources
from trainer.model import structure
from trainer.model.source import ModelSource
from trainer.settings.commands import TrainSettings
from trainer.settings.groups import DataSettings
from trainer.settings.request import Request

T = TypeVar("T", bound=TrainSettings)
D = TypeVar("D", bound=DataSettings)
DEFAULT_MAX_LENGTH = 2048


def with_absolute_paths(request: Request[T]) -> Request[T]:
    """The record must mean the same from any working directory."""
    settings = request.settings
    changes: dict[str, Any] = {
        "data": sources.absolute(settings.data),
        "eval_data": sources.absolute(settings.eval_data),
    }
    for name in ("model", "tokenizer"):
        if (given := getattr(settings, name)) and (folder := model_sources.local_folder(given)):
            changes[name] = str(folder)
    for name in ("chat_template", "prompt_template"):
        if (given := getattr(settings, name)) and given != "chatml" and (path := places.find_input(given)):
            changes[name] = str(path.absolute())
    return request.changed(**changes)


def locate_model(request: Request[T]) -> tuple[Request[T], ModelSource, Any]:
    settings = request.settings
    assert settings.model
    source = model_sources.locate(settings.model, settings, settings.revision)
    return request.changed(revision=source.commit), source, source.config()


def fit_length(request: Request[D], config: Any) -> Request[D]:
    settings, limit = request.settings, structure.position_limit(config)
    if (
        limit
        and (settings.max_length or 0) > limit
        and not structure.is_rotary(config)
        and "max_length" not in request.typed
    ):
        request = request.without(("max_length",), f"the model has {limit} positions")
    sides = (settings.source_max_len or 0) + (settings.target_max_len or 0)
    default = min(max(DEFAULT_MAX_LENGTH, sides), limit or 1 << 30)
    return request.changed(
        max_length=request.settings.max_length or default, template_date=settings.template_date or date.today()
    )


def prepare_data(request: Request[T], source: ModelSource, config: Any) -> tuple[Request[T], Dataset, list[int]]:
    """Also returns the embedding rows that the base can't have learned, which must train even under an adapter."""
    request = fit_length(request, config)
    settings = request.settings
    own = settings.tokenizer in (None, settings.model)
    origin = source if own else model_sources.locate(str(settings.tokenizer), settings, marker="tokenizer_config.json")
    tokenizer = origin.tokenizer()
    knows_chatml = own and _uses_chatml(tokenizer)
    if settings.chat_template:
        tokenizers.set_template(tokenizer, settings.chat_template)
    dataset = datasets.prepare(tokenizer, settings, settings.cache_dir, settings.eval_data, settings.eval_split)
    request = check_use(request, dataset)
    if dataset.is_plain_text:
        request = request.without(("eval_samples",), "the data is plain text")
    if settings.val_set_size >= max(2, len(dataset.train) / 2) and "val_set_size" in request.from_recipe:
        console.notice(
            f"The recipe would hold out {settings.val_set_size:g} of {len(dataset.train)} examples; a tenth is."
        )
        request = request.changed(val_set_size=0.1)
    if request.settings.val_set_size:
        dataset.hold_out(request.settings.val_set_size, settings.seed)
    check_positions(max(dataset.train.longest, dataset.held_out.longest), config)
    rows = list(range(config.get_text_config().vocab_size, len(tokenizer)))
    if rows and settings.noresize:
        raise UsageError(f"The tokenizer has {len(rows)} new tokens, and --noresize forbids adding them.")
    if _uses_chatml(tokenizer) and not knows_chatml:
        added = tokenizer.get_added_vocab()
        rows = sorted({*rows, *(added[token] for token in tokenizers.CHATML_TOKENS if token in added)})
    return request, dataset, rows


def check_positions(longest: int, config: Any) -> None:
    """Learned positions end at the model's limit. Rotary ones go on, though the model has never seen them."""
    limit = structure.position_limit(config)
    if limit and longest > limit:
        problem = f"The longest example has {longest} tokens, and the model was made for {limit}."
        if not structure.is_rotary(config):
            raise UsageError(f"{problem} Give --max_length {limit}.")
        console.notice(problem)


def _uses_chatml(tokenizer: Any) -> bool:
    return any(tokenizers.CHATML_TOKENS[1] in text for text in tokenizers.template_sources(tokenizer).values())


def check_use(request: Request[D], dataset: Dataset) -> Request[D]:
    settings, formatter = request.settings, dataset.formatter
    if not {"pair", "choice"} & set(dataset.shapes):
        request = request.without(("prompt_template",), "the data has no prompt and answer pairs")
    if dataset.is_plain_text:
        request = request.without(("system_prompt",), "the data is plain text")
        if settings.chat_template:
            console.notice("The data is plain text, so the chat template is only saved with the result.")
    elif formatter.template and formatter.prompt_template is None:
        split = [stop for stop in formatter.template.stops if len(formatter.tokenizer.tokenize(stop)) > 1]
        if split:
            console.notice(
                f"The template ends answers in {split[0]}, which is not one token here, so generation won't stop on it."
            )
    return request
