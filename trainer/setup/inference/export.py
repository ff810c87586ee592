"""Resolve an `export` request: the model, its prompt format, and the prompts to check the result on."""

from trainer.errors import UsageError
from trainer.export import cases
from trainer.export.cases import Case
from trainer.export.pipeline import ExportSpec
from trainer.export.serving_format import ServingFormat
from trainer.inference.loaded_model import LoadedModel
from trainer.inference.prompt_format import PromptFormat
from trainer.runtime import console
from trainer.settings.commands.export import ExportSettings
from trainer.settings.groups.data import PromptSettings
from trainer.settings.legacy import Legacy
from trainer.settings.request import Request
from trainer.setup.inference import models, rows
from trainer.setup.inference.models import InferenceSettings


def resolve(request: Request[ExportSettings], name: str) -> ExportSpec:
    settings = request.settings
    stored = models.find(request)
    if not (stored.is_adapter or settings.check):
        request.without(("base_model",), "the model is not an adapter, and nothing is checked")
    base = stored.base(settings, settings.base_model) if stored.is_adapter else None
    shared, model = models.load(request, stored, base)
    models.refuse_format_for_plain_text(shared, model)
    prompt_format = models.prompt_format(shared, model)
    watches = model.watch_files()
    rows_to_check = _cases(shared, model, prompt_format, settings.limit) if settings.check else []
    text_cases = cases.of_text(rows_to_check)
    keeps_vision = stored.provenance.get("images") or len(text_cases) < len(rows_to_check)
    images = model.images if keeps_vision else None
    image_cases = []
    if images and settings.check:
        image_cases = cases.of_images(rows_to_check, prompt_format)
        text_cases = text_cases or cases.built_in(prompt_format, settings.limit)
    serving = ServingFormat(prompt_format, stored.keeps(Legacy.SPELLED_STOP_TOKENS), images)
    return ExportSpec(settings, name, model, serving, text_cases, image_cases, watches)


def _cases(
    request: Request[InferenceSettings], model: LoadedModel, prompt_format: PromptFormat, limit: int
) -> list[Case]:
    def from_rows() -> list[Case]:
        examples, dataset = rows.read(request, model, needs_originals=True)
        return cases.from_rows(examples, dataset, limit)

    if request.settings.data:
        return from_rows()
    if request.typed & PromptSettings.model_fields.keys():  # The held-out rows have the run's own prompt.
        console.notice("The check uses built-in prompts, since the prompt is not the run's. --data gives it others.")
    elif rows.exist(request.settings, model) and not model.continues_text:
        try:
            return from_rows()
        except UsageError as error:
            console.notice(f"The check uses built-in prompts, since the held-out rows can't be used. {error}")
    return cases.built_in(prompt_format, limit)
