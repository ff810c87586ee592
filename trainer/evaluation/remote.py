"""Score a model behind an endpoint, by its answers."""

from collections import Counter
from collections.abc import Sequence

from trainer.data.formats import asking
from trainer.data.formats.messages import Chat
from trainer.data.question_rows import QuestionRow
from trainer.errors import CommandError, UsageError
from trainer.evaluation import completions
from trainer.evaluation.completions import Prediction
from trainer.evaluation.measurement import Measurement
from trainer.evaluation.questions import Question
from trainer.model.generation.requests import Prompt
from trainer.respondents.base import Reply, ReplyOptions, Respondent
from trainer.rewards.calls import RewardInput
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings


def _options(settings: EvalSettings, count: int) -> ReplyOptions:
    seeds = range(settings.seed, settings.seed + count) if settings.temperature else ()
    return ReplyOptions(settings.max_new_tokens, settings.temperature, settings.top_p, seeds)


def measure(model: Respondent, rows: Sequence[QuestionRow], settings: EvalSettings) -> Measurement:
    asked = [_question(position, row) for position, row in enumerate(rows)]
    functions = completions.load_metrics([question.row for question in asked if question.row], settings)
    replies = model.ask([row.chat for row in rows], _options(settings, len(rows)))
    for question, reply in zip(asked, replies, strict=True):
        if reply.may_pass_later:  # The model is not to blame, so it must not lower the score.
            raise CommandError(
                f"The server failed at {question.place}: {reply.problem}\nThe same command asks only for the rest."
            )
    unanswered = Counter(reply.outcome for reply in replies if not reply.is_whole)
    if unanswered:
        place, problem = next(
            (each.place, reply.problem) for each, reply in zip(asked, replies, strict=True) if reply.problem
        )
        if unanswered["failed"] == len(rows):
            raise UsageError(f"The endpoint answered no row. At {place}: {problem}")
        kinds = ", ".join(f"{count:,} {outcome}" for outcome, count in unanswered.items())
        console.notice(f"Of {len(rows):,} answers, these earn no built-in score: {kinds}. At {place}: {problem}")
    predictions = list(map(_prediction, asked, replies))
    measurement = completions.score(predictions, functions, settings.seed)
    measurement.details["unanswered"] = dict(unanswered)
    for line, reply in zip(measurement.predictions, replies, strict=True):
        line["error"] = reply.problem
    return measurement


def answer_prompt(model: Respondent, settings: EvalSettings) -> dict[str, str | bool]:
    chat = asking.with_settings(Chat([{"role": "user", "content": settings.prompt}]), settings)
    (reply,) = model.ask([chat], _options(settings, 1))
    if reply.outcome == "failed":
        raise UsageError(f"There is no answer: {reply.problem}")
    if reply.problem:
        console.notice(f"This is no whole answer: {reply.problem}.")
    return {"answer": reply.shown, "stopped": reply.is_whole}


def _question(position: int, row: QuestionRow) -> Question:
    original = row.original
    return Question(
        position=position,
        prompt=Prompt(()),
        reference=original.reference.strip(),
        label=original.reference,
        is_prompt_only=True,
        options=row.options,
        row=RewardInput(original.prompt, "", original.reference, original.columns, original.place),
        shown=original.question,
        place=original.short_place,
    )


def _prediction(question: Question, reply: Reply) -> Prediction:
    assert question.row
    row = question.row._replace(text=reply.with_think_tags, finished=reply.is_whole)
    return Prediction(question, question.shown, reply.shown, reply.is_whole, reply.is_whole, row)
