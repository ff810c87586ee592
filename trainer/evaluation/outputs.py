"""Write an evaluation to `--output_dir`, and add it to its run's report."""

from collections.abc import Callable
from pathlib import Path

from trainer.data.readers import sources
from trainer.data.store import kinds
from trainer.errors import first_line
from trainer.evaluation.folder import PREDICTIONS, SCORES, EvalFolder
from trainer.evaluation.measurement import Measurement, RowOutcome, Scores
from trainer.evaluation.spec import EvalData, EvalSpec
from trainer.inference.loaded_model import LoadedModel
from trainer.reporting import evaluations, intervals, report_file, score_names
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings
from trainer.storage import files, paths


def save(settings: EvalSettings, scores: Scores, tuned: Measurement, base: Measurement | None) -> Scores:
    """Return the scores as saved, which name the file of predictions."""
    predictions = tuned.predictions
    if base:
        pairs = zip(predictions, base.predictions, strict=True)
        predictions = [line | {"base_prediction": base_line["prediction"]} for line, base_line in pairs]
    folder = EvalFolder(Path(str(settings.output_dir)), with_predictions=bool(predictions))
    with folder.replacing(settings.overwrite) as staging:
        if predictions:
            scores = scores | {"predictions": str(folder.path / PREDICTIONS)}
            lines = [console.json_line(line) + "\n" for line in console.fit_for_json(predictions)]
            files.write_text(staging / PREDICTIONS, "".join(lines))
        files.write_json(staging / SCORES, console.fit_for_json(scores))
    return scores


def keep_in_run(model: LoadedModel, write: Callable[[RunFolder, Record], None]) -> None:
    """If the model is a local run, write to its folder, and show that in its report."""
    stored = model.stored
    if edited := stored.edited_files():
        console.notice(f"{', '.join(edited)} changed after the run, so these scores are not kept as the run's.")
        return
    if not stored.record or paths.is_in_bucket(stored.source.name):
        return
    folder = model.run_folder
    try:
        write(folder, stored.record)
        if report_file.is_ours(folder):
            report_file.write(folder, stored.record)
            console.say(f"The run's report now shows this: {folder.report}")
    except OSError as error:
        console.notice(f"The run's report can't be updated: {first_line(error)}.")


def add_to_report(spec: EvalSpec, tuned: Measurement, base: Measurement | None) -> None:
    def write(folder: RunFolder, record: Record) -> None:
        if spec.data and tuned.ratios:
            worst = [_with_thumbnails(row, spec.data) for row in tuned.worst_first[: evaluations.WORST_ANSWERS]]
            evaluations.write(folder, record, _for_the_run(spec, spec.data, tuned, base), worst)
        if "forgetting" in tuned.details:
            evaluations.write_finding(folder, record, "forgetting", tuned.details["forgetting"])

    if tuned.ratios or "forgetting" in tuned.details:
        keep_in_run(spec.model, write)


def _with_thumbnails(row: RowOutcome, data: EvalData) -> RowOutcome:
    thumbnails = data.dataset.thumbnails(kinds.preferred(data.examples)[row["example"] - 1].ids)
    return row | {"thumbnails": thumbnails} if thumbnails else row


def _for_the_run(spec: EvalSpec, data: EvalData, tuned: Measurement, base: Measurement | None) -> dict[str, object]:
    examples = data.examples
    of_classes = {name: tuned.details[name] for name in score_names.OF_CLASSES if name in tuned.details}
    return {
        "data": _data_name(spec.settings, len(examples)),
        "source": [paths.origin_of(path) for path in sources.absolute(spec.settings.data)],
        "rows": examples.checksum(),
        "examples": len(examples),
        "answered": len(tuned.rows) or None,
        "scores": tuned.values | of_classes,
        "intervals": intervals.of_scores(tuned.ratios),
        "base": base.values if base else None,
        "classes": tuned.details.get("classes"),
        "confusion_matrix": tuned.details.get("confusion_matrix"),
        "confusions": tuned.details.get("confusions"),
        "confusions_left_out": tuned.details.get("confusions_left_out"),
        "fields_left_out": tuned.details.get("fields_left_out"),
    }


def _data_name(settings: EvalSettings, examples: int) -> str:
    name = ", ".join(Path(path).name for path in settings.data) or evaluations.HELD_OUT
    if settings.dataset_split:
        name += f", {settings.dataset_split}"
    if settings.limit == examples:
        name += f", first {examples:,}"
    return name
