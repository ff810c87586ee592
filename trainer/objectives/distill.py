"""Learn from a teacher. At each token of an answer, p is the teacher's distribution and q the student's:

    text        loss = -log q(token)    on the teacher's answer
    top-k       loss = KL(p || q)       on the teacher's answer
    on-policy   loss = KL(q || p)       on an answer that the student has just sampled

The divergences are over the teacher's k likeliest tokens, with all other tokens together as one more.
On-policy, all stop tokens count as one. Otherwise a student that ends with another than its teacher learns not to end.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.data.store.answers import AnsweredPrompts
from trainer.data.store.examples import Tokens
from trainer.data.store.kinds import Prompts
from trainer.errors import UsageError
from trainer.model import head, top_k
from trainer.model.generation.requests import SamplingParams
from trainer.model.runner import ModelRunner
from trainer.model.transfer import send
from trainer.objectives import averaging, scoring
from trainer.objectives.base import Batch, Objective, OtherMemory, Policy, RolloutShape, Unit
from trainer.objectives.context import RunContext
from trainer.objectives.teacher import answering
from trainer.objectives.teacher.asking import Teacher
from trainer.respondents.base import Reply
from trainer.run.scores import Metric
from trainer.settings.commands.distill import DistillSettings, TeacherSettings


class Distill(Objective[DistillSettings]):
    """A unit is one answer after its prompt. Its `extra` has a `token_type` for each token of the answer."""

    data_kind = "prompts"
    settings_groups = (TeacherSettings,)
    compared_shares: ClassVar = {
        "agreement": "the held-out answers are the teacher's, word for word",
        "token_agreement": "the tokens of the teacher's held-out answers are the student's first choice",
    }
    uses_dropout = False  # The teacher's probabilities were computed without it.

    def __init__(self, dataset: Dataset, sampler: Sampler, settings: DistillSettings) -> None:
        super().__init__(dataset, sampler, settings)
        self.prompts = cast(Prompts, dataset.train)
        self.is_soft = settings.on_policy or bool(dataset.teacher and dataset.teacher.summary["top_k"])
        self.lowers_cross_entropy = not self.is_soft
        if self.is_soft:
            self.main_metric = Metric("kl")
            self.metrics = ("kl",)
        if settings.on_policy:
            longest = int(self.prompts.index["completion_start"].max())
            self.rollouts = RolloutShape(longest, 1, settings.max_completion_length, settings.sampling_batch_size)
            self.keeps_starting_weights = settings.teacher in (None, settings.model)

    @cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self.dataset, self.settings, self.context)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return self.dataset.formatter.stop_ids()

    # Before training

    @classmethod
    def with_answers(cls, dataset: Dataset, settings: DistillSettings, context: RunContext) -> Dataset:
        """On-policy, only the held-out prompts need the teacher's own answers."""
        prompts = cast(Prompts, dataset.held_out)
        if not settings.on_policy:
            prompts = prompts.together_with(dataset.train)
        if not (context.ranks and len(prompts)):
            return dataset
        answers = answering.answers_to(prompts, Teacher(dataset, settings, context), context.ranks)
        answered = dataset.answered_by(answers, ("held_out",) if settings.on_policy else ("train", "held_out"))
        _require_answers(dataset, answered, context)
        return answered

    def check_setup(self) -> None:
        if self.settings.on_policy or not self.dataset.teacher:
            _ = self._teacher.top_k  # It refuses a teacher that can't give its probabilities.

    def other_memory(self) -> OtherMemory:
        teacher = self._teacher
        if self.settings.on_policy:
            return OtherMemory(beside={} if teacher.is_the_student else {"teacher": teacher.local.memory})
        if self.dataset.teacher:  # It has been and gone.
            return OtherMemory()
        of_teacher = {"teacher's pass": teacher.local.memory} if teacher.is_local else {}
        return OtherMemory(before=of_teacher | scoring.judge_memory(self.settings, self.context))

    # A step

    def units(self, step: int) -> list[Unit]:
        examples = self.sampler.examples(step)
        if isinstance(self.prompts, AnsweredPrompts):
            return _units(self.prompts, examples)
        longest = [0] * self.settings.max_completion_length  # For the memory plan, while there are no answers.
        return [Unit((Tokens.of(self.prompts.prompt(example), longest),)) for example in examples]

    def batch(self, step: int, policy: Policy) -> Batch:
        settings = self.settings
        if not settings.on_policy:
            return super().batch(step, policy)
        examples = self.sampler.examples(step)
        prompts = [self.prompts.prompt(example).tolist() for example in examples]
        seeds = [(settings.seed, step, example) for example in examples]
        sampling = SamplingParams(settings.max_completion_length, settings.temperature)
        samples = policy.roll_out(prompts, seeds, sampling, lambda _positions, sampled, _texts, _stop: sampled)
        answers = self._scored_by_teacher(examples, [sample.ids for sample in samples], policy)
        units = [
            Unit((Tokens.of(prompt, answer["id"]),), answer) for prompt, answer in zip(prompts, answers, strict=True)
        ]
        logged = {
            "answer_tokens": float(np.mean(list(map(len, answers)))),
            "cut_answers": float(np.mean([not sample.stopped for sample in samples])),
        }
        return Batch(units, self.denominator(units), logged)

    def _scored_by_teacher(self, examples: list[int], answers: list[list[int]], policy: Policy) -> list[np.ndarray]:
        teacher = self._teacher
        likeliest = teacher.top_k
        assert likeliest
        units = []
        prompts = teacher.local.prompts(teacher.chats(self.prompts, examples))
        for example, prompt, answer in zip(examples, prompts, answers, strict=True):
            if isinstance(prompt, Reply):
                raise UsageError(
                    f"The teacher can't read {self.dataset.shown(self.prompts, example)[1]}: {prompt.problem}."
                )
            units.append(Unit((Tokens.of(prompt, np.minimum(answer, likeliest.vocabulary - 1)),)))
        width = likeliest.width * max(map(len, answers))
        stop_ids = teacher.with_students_stop(np.array(self._stop_ids)).tolist()

        def score(runner: ModelRunner, micro_batch: Sequence[Unit]) -> Tensor:
            parts = _by_unit(runner, micro_batch, lambda logits, _: likeliest(top_k.merged(logits, stop_ids)))
            return torch.stack([functional.pad(part.flatten(), (0, width - part.numel())) for part in parts])

        with policy.as_started() if teacher.is_the_student else nullcontext():
            rows = policy.score(units, score, width, None if teacher.is_the_student else teacher.local.runner)
        return [
            teacher.as_tokens(np.array(answer), row.reshape(-1, likeliest.width)[: len(answer)])
            for answer, row in zip(answers, rows, strict=True)
        ]

    def micro_batch_loss(self, runner: ModelRunner, units: Sequence[Unit]) -> tuple[Tensor, Sequence[Tensor | float]]:
        sequences = [unit.sequences[0] for unit in units]
        if not self.is_soft:
            return runner.summed_loss(sequences), ()
        divergence = _divergence(units, runner, reverse=self.settings.on_policy)
        stop_ids = self._stop_ids if self.settings.on_policy else ()
        loss = runner.map_logits(sequences, lambda logits, at: divergence(top_k.merged(logits, stop_ids), at)).sum()
        return loss, (loss,)

    # Evaluating

    def evaluate(self, policy: Policy, step: int) -> dict[str, float]:
        """On the teacher's answers. Where every token is the student's first choice, it would answer the same."""
        held_out = cast(AnsweredPrompts, self.dataset.held_out)
        divergence, cross_entropy, agreeing = policy.score(_units(held_out, range(len(held_out))), _scores, 3).T
        tokens = held_out.trained_tokens
        losses = divergence if self.is_soft else cross_entropy
        line = averaging.over_tokens(np.column_stack([losses, agreeing, tokens]), self.dataset.by_source(held_out))
        line["eval_token_agreement"] = line.pop("eval_accuracy")
        line["eval_agreement"] = float(np.mean(agreeing == tokens))
        if self.is_soft:
            line["eval_kl"] = line["eval_loss"]
            line["eval_cross_entropy"] = float(cross_entropy.sum() / tokens.sum())
        return line


def _units(answered: AnsweredPrompts, positions: Sequence[int]) -> list[Unit]:
    return [Unit((answered[position],), answered.answer(position)) for position in positions]


def _divergence(units: Sequence[Unit], runner: ModelRunner, reverse: bool) -> head.OfLogits:
    tokens = np.concatenate([unit.extra for unit in units])
    ids = send(tokens["top_ids"].astype(np.int64), runner.device)
    log_probs = send(np.ascontiguousarray(tokens["log_probs"]), runner.device)

    def of_logits(logits: Tensor, labels: slice) -> Tensor:
        log_p = log_probs[labels].to(logits.device)
        log_q = top_k.log_probs_at(logits, ids[labels].to(logits.device))
        return top_k.kl_divergence(log_q, log_p) if reverse else top_k.kl_divergence(log_p, log_q)

    return of_logits


def _by_unit(runner: ModelRunner, units: Sequence[Unit], function: head.OfLogits) -> Sequence[Tensor]:
    values = runner.map_logits([unit.sequences[0] for unit in units], function)
    return values.split([unit.trained_tokens for unit in units])


def _scores(runner: ModelRunner, units: Sequence[Unit]) -> Tensor:
    """[units, 3]: the sums of KL(p || q), of the cross-entropy, and of the tokens that are the student's likeliest."""
    divergence = _divergence(units, runner, reverse=False)
    targets = send(np.concatenate([unit.extra["id"] for unit in units]).astype(np.int64), runner.device)

    def of_logits(logits: Tensor, labels: slice) -> Tensor:
        scores = head.scores_from_logits(logits, targets[labels].to(logits.device))
        return torch.cat([divergence(logits, labels)[:, None], scores], 1)

    return torch.stack([part.double().sum(0) for part in _by_unit(runner, units, of_logits)])


def _require_answers(asked: Dataset, answered: Dataset, context: RunContext) -> None:
    groups = {"training": answered.train}
    if len(asked.held_out):
        groups["held-out"] = answered.held_out
    emptied = [name for name, examples in groups.items() if not len(examples)]
    if asked.shares:
        emptied += [name for name, positions in answered.by_source(answered.train).items() if not len(positions)]
    if emptied:
        raise UsageError(
            f"None of the teacher's answers to the {emptied[0]} prompts can be used. "
            f"{context.folder.teacher}/left_out.jsonl has the reasons."
        )
