"""The teacher's pass: before the student loads, answer the prompts once, and keep the good answers in the run."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainer.data.answer_format import AnswerSurvey
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.images import image
from trainer.data.store import answers as stored
from trainer.data.store.answers import Answers, AnswersFolder, AnswerWriter
from trainer.data.store.kinds import Prompts
from trainer.data.tokenization.counts import MAX_PLACES
from trainer.data.tokenization.encoder import Encoded, Encoder
from trainer.distributed.ranks import Ranks
from trainer.errors import UsageError
from trainer.objectives import scoring
from trainer.objectives.teacher.asking import PROBE, Answer, Teacher
from trainer.respondents.base import Reply
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import aggregation, functions
from trainer.rewards.calls import ScoringContext
from trainer.rewards.rows import reward_input
from trainer.run import relay
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings
from trainer.storage import files

CHUNK = 256  # Prompts.
UNREWARDED = "unrewarded"


def answers_to(prompts: Prompts, teacher: Teacher, ranks: Ranks) -> Answers:
    """Those that the run has kept, or else new ones. Every rank must call it."""
    context = teacher.context
    folder = AnswersFolder((context.replayed or context.folder).teacher)
    has_begun = bool(context.earlier or context.replayed)
    if not ranks.on_rank_0(lambda: has_begun and folder.is_intact()):
        if context.replayed:
            raise UsageError(f"A replay needs the teacher's answers, and {folder.path} is missing or has changed.")
        ranks.on_rank_0(folder.refuse_conflicts)
        _Pass(teacher, prompts).run(folder, ranks)
    relay.from_rank_0(ranks, folder.path, lambda: [path.name for path in folder.path.iterdir() if path.is_file()])
    answers = Answers(folder)
    if answers.summary["prompts"] != prompts.checksum():
        raise UsageError(
            f"{context.folder.path} holds a run whose teacher answered other prompts: the data or a template has "
            "changed. Undo that to resume, choose another --output_dir, or start again with --overwrite."
        )
    return answers


class _Pass:
    def __init__(self, teacher: Teacher, prompts: Prompts) -> None:
        self.teacher = teacher
        self.prompts = prompts
        self.dataset = teacher.dataset
        self.settings = teacher.settings
        self.chunks = [range(len(prompts))[start : start + CHUNK] for start in range(0, len(prompts), CHUNK)]
        self.scorers = scoring.load(self.settings, teacher.context)
        self.encoder = Encoder(self.dataset.formatter, DataSettings(), position_limit=None)
        self.survey = AnswerSurvey()
        self.left_out: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}
        self.first_problem = ""

    def run(self, folder: AnswersFolder, ranks: Ranks) -> None:
        teacher = self.teacher
        scoring.check(self.scorers, self.dataset, self.prompts)
        log = teacher.log_for(self.prompts)
        learned = f"its {teacher.top_k.k} likeliest tokens" if teacher.top_k else "its text"
        reason = f", since {teacher.why_only_text}" if teacher.why_only_text else ""
        if self.settings.on_policy:
            console.say(f"{teacher.name} answers the {len(self.prompts):,} held-out prompts.")
        else:
            console.say(f"{teacher.name} answers {len(self.prompts):,} prompts. The student learns {learned}{reason}.")
        if teacher.is_local:
            self._fill_log(log, ranks)
        ranks.on_rank_0(lambda: self._write(folder, log))

    def _fill_log(self, log: ReplyLog, ranks: Ranks) -> None:
        """Then the teacher's weights can go, before a judge's load. Only a node's own ranks share its cache."""
        workers = ranks.size if self.settings.nnodes == 1 else 1
        with log.alone() if ranks.is_rank_0 else nullcontext():
            for chunk in self._with_progress(self.chunks[ranks.rank :: workers] if ranks.rank < workers else []):
                self.teacher.answers(self.teacher.chats(self.prompts, chunk), log)
        self.teacher.model.close()
        ranks.barrier()

    def _with_progress(self, chunks: list[range]) -> Iterator[range]:
        started = time.monotonic()
        for done, chunk in enumerate(chunks, 1):
            yield chunk
            if done < len(chunks):
                left = console.duration((time.monotonic() - started) * (len(chunks) - done) / done)
                console.say(f"teacher's pass  {chunk.stop:,}/{len(self.prompts):,} prompts  {left} left")

    def _write(self, folder: AnswersFolder, log: ReplyLog) -> None:
        with log.alone(), folder.replacing() as staging:
            with AnswerWriter(staging) as writer:
                for chunk in self.chunks if self.teacher.is_local else self._with_progress(self.chunks):
                    self._add_chunk(writer, chunk, self.teacher.answers(self.teacher.chats(self.prompts, chunk), log))
            self._require_answers()
            self._write_summary(staging)
        if self.settings.judge:
            self.teacher.context.models.open(self.settings.judge, self.settings.judge_endpoint).close()
        for line in self.teacher.context.models.usage():
            console.say(line)
        console.say(f"The answers are in {folder.path / stored.ANSWERS}")

    def _add_chunk(self, writer: AnswerWriter, chunk: range, answers: list[Answer]) -> None:
        chats = [self.dataset.chat(self.prompts, position) for position in chunk]
        answers = list(map(self._in_students_tokens, chunk, chats, answers))
        failed_rewards = self._failed_rewards(chunk, answers)
        for position, chat, (reply, tokens) in zip(chunk, chats, answers, strict=True):
            place = reward_input(self.dataset, self.prompts, position).place
            line = {"row": place} | _as_row(chat, reply)
            if problem := reply.problem or failed_rewards.get(position):
                writer.leave_out({"reason": problem} | line)
                self._count(f"teacher_{UNREWARDED if reply.is_whole else reply.outcome}", place, problem)
            else:
                assert tokens is not None
                writer.add(self.prompts, position, tokens, line)
                self.survey.add(Chat([reply.message]), "", place)

    def _count(self, event: str, place: str, problem: str) -> None:
        self.left_out[event] += 1
        self.places[event] = [*self.places.get(event, ()), place][:MAX_PLACES]
        self.first_problem = self.first_problem or f"{place}: {problem}"

    def _in_students_tokens(self, position: int, chat: Chat, answer: Answer) -> Answer:
        reply, tokens = answer
        if not reply.is_whole:
            return answer
        if tokens is None:
            template = self.dataset.formatter.template
            if self.dataset.formatter.prompt_template or not (template and template.reasoning_format):
                reply = replace(reply, reasoning="")
            (outcome,) = self.encoder.encode([self._exchange(chat, reply)])
            if not (isinstance(outcome, Encoded) and outcome.completion[1]):
                return Answer(replace(reply, outcome="failed", problem=f"the student can't write it: {outcome}"))
            ids = outcome.ids[slice(*outcome.completion)]
            tokens = np.zeros(len(ids), stored.token_type(0))
            tokens["id"] = ids
        limit = self.settings.max_length or self.dataset.position_limit
        if limit and len(self.prompts.prompt(position)) + len(tokens) > limit:
            return Answer(replace(reply, outcome="cut", problem=f"with its prompt, it has over {limit:,} tokens"))
        return Answer(reply, tokens)

    def _exchange(self, chat: Chat, reply: Reply) -> Chat | PromptCompletion:
        """An answer's tokens don't depend on the question's text."""
        if self.dataset.formatter.prompt_template and not (chat.tools or chat.messages[2:]):
            return PromptCompletion(PROBE, "", reply.text)
        return Chat([{"role": "user", "content": PROBE}, reply.message], chat.tools, chat.template_kwargs)

    def _failed_rewards(self, chunk: range, answers: list[Answer]) -> dict[int, str]:
        """Why an answer fails, by its prompt's position."""
        rows = {
            position: reward_input(self.dataset, self.prompts, position)._replace(
                text=reply.with_think_tags, ids=tokens["id"].tolist()
            )
            for position, (reply, tokens) in zip(chunk, answers, strict=True)
            if tokens is not None
        }
        context = ScoringContext(seconds=self.settings.reward_timeout)
        functions.seed(self.scorers, aggregation.combined_seed([chunk.start]), context)
        failures = {}
        for scorer in self.scorers if rows else ():
            scores = scorer(list(rows.values()), context)
            reasons = context.extras.get(f"{scorer.name}_reason", [""] * len(rows))
            for position, score, reason in zip(rows, scores, reasons, strict=False):
                if not scorer.passes(score):
                    given = "no score" if score is None or np.isnan(score) else f"{score:g}"
                    failures[position] = f"{scorer.name} gives it {given}. {reason}".strip()
        return failures

    def _require_answers(self) -> None:
        advice = " Raise --max_completion_length." if self.left_out["teacher_cut"] else ""
        if self.left_out.total() == len(self.prompts):
            raise UsageError(f"The teacher gave no answer to learn from. At {self.first_problem.rstrip('.')}.{advice}")
        if self.left_out["teacher_cut"]:
            console.notice(f"{self.left_out['teacher_cut']:,} long answer(s) of the teacher are left out.{advice}")

    def _write_summary(self, folder: Path) -> None:
        has_classes = self.settings.classes and not self.survey.spellings()
        summary = {
            "prompts": self.prompts.checksum(),
            "top_k": self.teacher.top_k.k if self.teacher.top_k else 0,
            "left_out": dict(self.left_out),
            "places": self.places,
            "answers": self.survey.result() if has_classes else None,
            "labels": self.survey.result(takes_any_labels=True) if has_classes else None,
        }
        files.write_json(folder / stored.SUMMARY, summary)


def _as_row(chat: Chat, reply: Reply) -> dict[str, object]:
    """As the student sees it, in a format that `lora` reads."""
    messages = [message | {"content": image.with_tags(message["content"])} for message in chat.messages]
    optional = {"tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
    return {"messages": [*messages, reply.message]} | {name: value for name, value in optional.items() if value}
