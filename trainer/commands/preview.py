"""`preview`: the tokens that a run would train on."""

from trainer.commands.results import Preview
from trainer.data.dataset import Dataset
from trainer.data.store.kinds import DataKind
from trainer.reporting import preview
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.train import PreviewSettings
from trainer.settings.request import Request
from trainer.setup import batch, inputs, parents


def execute(request: Request[PreviewSettings], _stop: StopRequest) -> Preview:
    dataset, count = _prepare(request)
    console.say(dataset.summary())
    return Preview(examples=[preview.json_row(dataset, index) for index in range(count)], counts=dataset.counts)


def run(request: Request[PreviewSettings], _stop: StopRequest) -> None:
    """Print examples one at a time, since there may be millions."""
    dataset, count = _prepare(request)
    if request.settings.as_json:
        preview.print_json(dataset, count)
    else:
        preview.print_text(dataset, count)


def _prepare(request: Request[PreviewSettings]) -> tuple[Dataset, int]:
    """Also return how many examples to show."""
    request, source, parent = parents.find(rules.check_inputs(request))
    kind: DataKind | None = "prompts" if request.settings.command_for_prompts else None
    request, dataset, _ = inputs.prepare_data(request, source, parent, kind)
    if dataset.by_source(dataset.train):  # The sampler counts what a run would draw from each source.
        batch.sampler_for(request, dataset, request.settings.nproc or 1)
    total = len(dataset.train)
    return dataset, min(request.settings.limit or total, total)
