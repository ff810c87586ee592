"""`compare`: runs side by side, as a table and as a page."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.commands import calling
from trainer.commands.results import Comparison
from trainer.errors import UsageError
from trainer.model.loading.source import local_folder
from trainer.reporting import comparison, comparison_page, intervals
from trainer.reporting.paired import Paired
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.compare import CompareSettings
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.request import Request
from trainer.setup import other_models
from trainer.setup.other_models import OpenModels
from trainer.storage import files, paths, run_files

if TYPE_CHECKING:
    from trainer.evaluation.measurement import Measurement
    from trainer.run.results import StoredModel

MOST_SETTINGS = 5
MOST_SCORES = 3
LONGEST_SETTING = 24
READING = ("columns", "prompt_columns", "completion_columns")


def execute(request: Request[CompareSettings], _stop: StopRequest) -> Comparison:
    settings = request.settings
    if not settings.runs:
        raise UsageError("Name the runs: tunecrate compare RUN_FOLDER RUN_FOLDER.")
    output_dir = Path(settings.output_dir or paths.outputs() / "compare")
    if settings.data:
        return _on_data(rules.check_endpoints(request), output_dir)
    request.without(sorted(request.typed - {"runs", "output_dir", "as_json", "cache_dir"}), "there is no --data")
    return of(list(settings.runs), output_dir)


def of(names: list[str], output_dir: Path) -> Comparison:
    """Compare runs, or the points of sweeps, and write the page."""
    runs = comparison.read(names)
    _write_page(runs, {}, output_dir)
    for warning in comparison.warnings(runs):
        console.notice(warning)
    return Comparison(run.summary for run in runs)


def _write_page(
    runs: list[comparison.ComparedRun], paired: dict[str, Paired], output_dir: Path, verdicts: Sequence[object] = ()
) -> None:
    files.require_writable(output_dir, "--output_dir")
    with comparison_page.PageFolder(output_dir).replacing() as staging:
        files.write_text(staging / run_files.COMPARISON, comparison_page.render(runs, paired))
        if verdicts:
            lines = [console.json_line(line) + "\n" for line in console.fit_for_json(verdicts)]
            files.write_text(staging / run_files.GRADES, "".join(lines))
            console.say(f"The judge's verdicts and reasons: {output_dir / run_files.GRADES}")
    console.say(f"The page: {output_dir / run_files.COMPARISON}")


def _on_data(request: Request[CompareSettings], output_dir: Path) -> Comparison:
    """Score each model on the rows, and return them with the best first."""
    settings = request.settings
    names = list(dict.fromkeys(run for name in settings.runs for run in comparison.runs_named(name)))
    if len(names) < 2:
        raise UsageError("With --data, name two runs or more. A base model counts as one.")
    files.require_writable(output_dir, "--output_dir")
    comparison_page.PageFolder(output_dir).refuse_conflicts()

    from trainer.agents import toolbox
    from trainer.evaluation import judging, pairing
    from trainer.rewards import functions
    from trainer.setup.inference import judges, models

    shared = {name: value for name, value in settings if name in EvalSettings.model_fields and name != "output_dir"}
    asked = Request("eval", EvalSettings().model_copy(update=shared), request.typed & shared.keys() | {"compare"})
    local = [name for name in names if not settings.endpoint or local_folder(paths.fetched(name))]
    if local == names:
        request.without(("endpoint",), "every name is a folder here")
    stored = {name: models.find(asked.changed(model=name)) for name in local}
    verdicts = []
    with other_models.for_one_command(settings, settings.cache_dir) as others:
        all_judges = judges.of(asked.settings, others)
        measurements = _measure_all(asked, names, stored, others)
        for judge in all_judges:
            judge.check(measurements[0].answers)
            verdicts += judging.add_wins(measurements, names, judge)
        tools = toolbox.of(settings)
        of_environment = tools.definitions.reward_name if tools else None
    metrics = [*functions.names(settings.metric), *filter(None, [of_environment])]
    paired = dict(zip(names, pairing.against_first(names, measurements, metrics), strict=True))

    folders = {name: Path(model.source.name).parent for name, model in stored.items() if model.record}
    runs = comparison.read(list(map(str, folders.values()))) if folders else []
    _write_page(runs, paired, output_dir, verdicts)
    summaries = {run.path: run.summary for run in runs}
    return Comparison(
        summaries.get(folders.get(name, Path()), {})
        | {"run": name, "against_first": {key: value for key, value in against.items() if key != "changes"}}
        for name, against in sorted(paired.items(), key=lambda item: -item[1]["value"])
    )


def _measure_all(
    asked: Request[EvalSettings], names: list[str], stored: dict[str, "StoredModel"], others: OpenModels
) -> list["Measurement"]:
    """A name that isn't in `stored` is at the endpoint."""
    from trainer.commands import evaluate
    from trainer.setup.inference import eval_preflight

    settings = asked.settings
    provenances = {name: stored[name].provenance if name in stored else {} for name in names}
    # Unless all have classes to choose from, all must write their answers.
    have_classes = settings.classes and all((each.get("answers") or {}).get("classes") for each in provenances.values())
    asked = asked.changed(generate=bool(settings.metric) or not have_classes)
    # Any other model is given the rows as the first run among them was.
    reading = next(filter(None, provenances.values()), {})
    measurements = []
    for name, provenance in provenances.items():
        console.say(f"{name}:")
        columns = {} if provenance else {key: tuple(reading[key]) for key in READING if reading.get(key)}
        of_model = asked.changed(model=name).with_defaults(**columns)
        if name in stored:
            of_model = of_model.changed(endpoint=None)
        elif stored:  # The flags for local models are theirs.
            of_model = replace(
                of_model, typed=of_model.typed - {*rules.ONLY_FOR_A_LOCAL_MODEL, *rules.FOR_ANY_LOCAL_MODEL}
            )
        measurements.append(evaluate.measure(eval_preflight.check(of_model).changed(output_dir=None), others)[0])
    return measurements


def _paired_table(result: Comparison) -> str:
    first = result[0]["against_first"]
    rows = [("run", first["score"], "difference", "fixed", "broken")]
    for summary in result:
        against = summary["against_first"]
        changes = ("", "", "")
        if against["verdict"]:
            difference = intervals.as_text(against["difference"], against["interval"], sign="+")
            changes = (difference, f"{against['fixed']:,}", f"{against['broken']:,}")
        rows.append((summary["run"], intervals.as_text(against["value"], against["value_interval"]), *changes))
    verdicts = filter(None, (summary["against_first"]["verdict"] for summary in result))
    return "\n".join([console.table(rows), "Brackets are 95% intervals.", *verdicts])


def as_text(result: Comparison, _settings: object = None) -> str:
    if "against_first" in result[0]:
        return _paired_table(result)
    tables = [_scores_table(result, data_name, table) for data_name, table in comparison_page.tables(result).items()]
    if result[0]["settings"]:
        tables.insert(0, _settings_table(result))
    return "\n\n".join(tables) + "\nBrackets are 95% intervals."


def _settings_table(result: Comparison) -> str:
    differing = list(result[0]["settings"])
    names = differing[:MOST_SETTINGS]
    rows = [["run", *names]]
    for summary in result:
        values = [comparison_page.setting_text(summary["settings"][name]) for name in names]
        rows.append([summary["run"], *(console.excerpt(value, LONGEST_SETTING) for value in values)])
    return console.table(rows) + _left_out(len(differing) - MOST_SETTINGS, "setting")


def _scores_table(result: Comparison, data_name: str, table: comparison_page.Table) -> str:
    names = list(table)[:MOST_SCORES]
    rows = [[f"on {data_name}", *names] if data_name else ["run", "status", *names]]
    for index, summary in enumerate(result):
        row = [summary["run"]]
        if not data_name:
            row.append(comparison_page.status_text(summary))
        rows.append(row + [intervals.as_text(*table[name][index]) for name in names])
    return console.table(rows) + _left_out(len(table) - MOST_SCORES, "score")


def _left_out(count: int, noun: str) -> str:
    return f"\nThe page has {count} more {noun}(s)." if count > 0 else ""


run = calling.printing(execute, as_text)
