"""`compare`: runs side by side, as a table and as a page."""

from pathlib import Path

from trainer import console, files, places
from trainer.commands import calling
from trainer.commands.results import Comparison
from trainer.errors import UsageError
from trainer.run import comparison
from trainer.settings.commands import CompareSettings
from trainer.settings.request import Request
from trainer.signals import StopRequest

MOST_SETTINGS, MOST_SCORES = 5, 2


def execute(request: Request[CompareSettings], _stop: StopRequest) -> Comparison:
    settings = request.settings
    if not settings.runs:
        raise UsageError("Name the runs: tunecrate compare RUN_FOLDER RUN_FOLDER.")
    return of(list(settings.runs), Path(settings.output_dir or places.outputs() / "compare"))


def of(names: list[str], output_dir: Path) -> Comparison:
    """Compare runs, or the points of sweeps, and write the page."""
    runs = comparison.read(names)
    files.require_writable(output_dir, "--output_dir")
    page = comparison.PageFolder(output_dir)
    with page.replacing() as staging:
        files.write_text(staging / comparison.PAGE, comparison.render(runs))
    for warning in comparison.warnings(runs):
        console.notice(warning)
    console.say(f"The page: {output_dir / comparison.PAGE}")
    return Comparison(run.summary for run in runs)


def as_text(result: Comparison, _settings: object = None) -> str:
    settings = list(result[0]["settings"])
    scores = [name for name in comparison.score_names(result) if "/" not in name]
    rows = [("run", "status", "held-out loss", *scores[:MOST_SCORES])]
    differing = [("run", *settings[:MOST_SETTINGS])]
    for run in result:
        own = (comparison.with_interval(run["scores"].get(name), run["intervals"].get(name)) for name in rows[0][3:])
        loss = comparison.with_interval(run["eval_loss"], run["eval_loss_interval"])
        rows.append((run["run"], comparison.status(run), loss, *own))
        values = (console.excerpt(comparison.shown(run["settings"][name]), 24) for name in differing[0][1:])
        differing.append((run["run"], *values))
    is_cut = len(settings) > MOST_SETTINGS or len(comparison.score_names(result)) > len(rows[0][3:])
    above = f"{console.table(differing)}\n\n" if settings else ""
    return f"{above}{console.table(rows)}\nBrackets are 95% intervals." + " The page has more columns." * is_cut


run = calling.printing(execute, as_text)
