"""`audit`: list a run's rows, those most likely to be wrong first."""

from trainer.commands import calling
from trainer.commands.results import Audited
from trainer.prediction.output_file import OutputFile
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.predict import AuditSettings
from trainer.settings.request import Request

KEPT_SUSPECTS = 20
SHOWN_SUSPECTS = 5


def execute(request: Request[AuditSettings], _stop: StopRequest) -> Audited:
    settings = request.settings
    rules.check_model_flags(settings)
    output = OutputFile(settings.output)
    output.refuse_conflicts()

    from trainer.evaluation import outputs
    from trainer.prediction.audit import COLUMNS
    from trainer.reporting import evaluations
    from trainer.setup.inference import audit as audits

    audit, model = audits.resolve(request, output)
    table = output.table(audit.dataset.train_sources, COLUMNS)
    for cells, added in audit.rows([(position, None) for position in range(len(audit.examples))]):
        table.see(cells, f"{added['source']}, row {added['row']}")
    table.arrow_types = {}  # The rows come from the cache, where they are JSON.
    ranked = audit.ranked()
    audit.dataset.require_unchanged()
    with output.writing({}) as target:
        table.write(target, audit.rows(ranked[: settings.limit or None]))

    suspects = []
    for position, finding in ranked[:KEPT_SUSPECTS]:
        if finding:
            shown, place = audit.dataset.shown(audit.examples, position)
            row = {"place": place, "prompt": shown, "reference": audit.original(position).reference}
            suspects.append(row | {"reason": finding.reason, "suggestion": finding.suggestion})
    outputs.keep_in_run(model, lambda folder, record: evaluations.write_finding(folder, record, "suspects", suspects))
    return Audited(output=str(output.file), rows=len(ranked), suspects=suspects)


def _as_text(result: Audited, _settings: AuditSettings) -> str:
    columns = ("place", "prompt", "reference", "suggestion", "reason")
    rows = [[console.excerpt(row[name], 48) for name in columns] for row in result.suspects[:SHOWN_SUSPECTS]]
    table = console.table([("row", "prompt", "answer", "suggestion", "reason"), *rows])
    return f"{table}\n{result.output} has all {result.rows:,} rows, the most suspect first. Read until they look right."


run = calling.printing(execute, _as_text)
