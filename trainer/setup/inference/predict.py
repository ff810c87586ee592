"""Resolve a `predict` request."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from trainer.data.prompt_rows import PromptReader
from trainer.data.readers.sources import Source
from trainer.data.templates import tokenizer_setup
from trainer.data.tokenization.prompts import PromptEncoder
from trainer.export import merging
from trainer.inference.answering import Answerer
from trainer.model import structure
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SamplingParams
from trainer.prediction.journal import Journal
from trainer.prediction.local import LocalResponder
from trainer.prediction.output_file import OutputFile
from trainer.prediction.predictor import PredictSpec
from trainer.runtime import allocator, console
from trainer.settings.commands.predict import PredictSettings
from trainer.settings.request import Request
from trainer.setup.inference import models
from trainer.setup.other_models import OpenModels
from trainer.storage import files

CHUNK_ROWS = {"cpu": 256, "cuda": 4096, "endpoint": 1024}
DEFAULT_NEW_TOKENS = 256
# They say where things are, or how the work is done, and not what the answers are.
NOT_FINGERPRINTED = {
    *("model", "base_model", "data", "output", "overwrite", "nproc", "as_json", "cache_dir", "trust_remote_code"),
    *("template_date", "api_key_env", "concurrency"),
}


def resolve(
    request: Request[PredictSettings], sources: list[Source], output: OutputFile, journal: Journal
) -> PredictSpec:
    if request.settings.endpoint:
        return _resolve_remote(request.settings, sources, output, journal)
    stored = models.find(request)
    base = stored.base(request.settings, request.settings.base_model) if stored.is_adapter else None
    if not base:
        request.without(("base_model",), "the model is not an adapter")
    shared, model = models.load(request, stored, base)
    models.refuse_format_for_plain_text(shared, model)
    models.require_tools(model, are_offered=False)
    if "max_length" not in request.typed:  # Training cut its rows there, but a prompt is never cut.
        shared = shared.changed(max_length=None)
    shared, machine = models.prepare_machine(shared, model)
    settings = request.changed(**dict(shared.settings)).settings
    formatter = models.prompt_format(shared, model, takes_text_as_is=True).formatter
    watches = model.watch_files()
    answers = model.answers(settings.classes)
    if answers:
        request.without(("temperature",), "the model chooses among known answers (--classes false lets it write)")
        if answers["classes"] and "calibration" not in answers:
            console.notice(
                "No held-out rows were scored in training, so the confidence is the model's own, uncalibrated."
            )
    most = max(DEFAULT_NEW_TOKENS, models.room_for_answers(stored.provenance.get("longest_answer", 0), answers))
    sampling = SamplingParams(settings.max_new_tokens or most, settings.temperature, settings.top_p)

    @contextmanager
    def responder() -> Iterator[LocalResponder]:
        generator = Generator.of(model.load_runner(machine, settings), formatter)
        allocator.keep_freed_memory()
        answerer = Answerer(generator, formatter, answers, sampling, settings.per_device_eval_batch_size)
        encoder = PromptEncoder(formatter, settings, structure.position_limit(model.config))
        with generator.prepared():
            yield LocalResponder(answerer, encoder, settings.seed)

    def require_unchanged() -> None:
        for watch in watches:
            watch.require_unchanged()

    prompting = [tokenizer_setup.template_sources(model.tokenizer), formatter.prompt_template, answers]
    names_columns = request.typed & {"columns", "prompt_columns", "image_columns"}
    reader = PromptReader(sources, settings, None if names_columns else model.prompt_columns(), bool(model.images))
    inputs = {
        "weights": files.fingerprint(list(map(merging.identity, model.sources))),
        **fingerprints(settings, sources),
        "prompts": files.fingerprint(prompting),
        "images": reader.images_checksum(),
        "hardware": machine.device.type,
    }
    chunk_rows = CHUNK_ROWS[machine.device.type]
    return PredictSpec(reader, output, journal, answers, inputs, chunk_rows, responder, require_unchanged)


def _resolve_remote(
    settings: PredictSettings, sources: list[Source], output: OutputFile, journal: Journal
) -> PredictSpec:
    from trainer.prediction.remote import RemoteResponder

    endpoint = OpenModels(settings, journal.replies).remote(str(settings.model), str(settings.endpoint))
    reader = PromptReader(sources, settings, trained_with=None, takes_images=True)
    inputs = {"weights": endpoint.model, **fingerprints(settings, sources), "images": reader.images_checksum()}
    remote = RemoteResponder(endpoint, settings)
    return PredictSpec(
        reader, output, journal, None, inputs, CHUNK_ROWS["endpoint"], lambda: nullcontext(remote), lambda: None
    )


def fingerprints(settings: PredictSettings, sources: list[Source]) -> dict[str, str]:
    return {
        "data": files.fingerprint([source.checksum for source in sources]),
        "settings": files.fingerprint(settings.model_dump(mode="json", exclude=NOT_FINGERPRINTED)),
    }
