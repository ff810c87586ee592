"""The base of every objective on sampled answers. A step samples and rewards a group of completions per prompt.

advantage = (reward - the group's mean) / the group's standard deviation
loss      = sum over completions of loss(completion) / sampled tokens
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.data.store.examples import Tokens
from trainer.data.store.kinds import Prompts
from trainer.errors import RewardError, UsageError
from trainer.model.generation.requests import SampledCompletion, SamplingParams
from trainer.objectives import groups as rollout_groups
from trainer.objectives import scoring
from trainer.objectives.base import Batch, Objective, OtherMemory, Policy, RolloutShape, SettingsGroups, Unit
from trainer.objectives.groups import RolloutGroup, finite_mean
from trainer.objectives.preference import LEARNING_RATE_FACTOR
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import aggregation, functions
from trainer.rewards.aggregation import RewardAggregator
from trainer.rewards.calls import ScoringContext
from trainer.rewards.rows import reward_input
from trainer.run.metrics import Line
from trainer.run.scores import SOURCE_PREFIX, Metric
from trainer.settings.commands.grpo import GrpoSettings, RewardSettings
from trainer.settings.legacy import Legacy
from trainer.user_code import loading

PROMPT_END = 16  # Tokens, enough for a marker that opens a thought.
WHOLE_REFERENCE = ("exact_match", "json_fields")  # Only a completion as long as its reference earns all of these.
STEPS_WITH_COMPLETIONS = 20  # About this many steps log a group's best and worst.


class CompletionInfo(NamedTuple):
    """A unit's `extra`."""

    reward: float  # NaN if every function abstained.
    advantage: float
    reference: np.ndarray | None = None  # The starting model's log-probability of each token.


class RolloutObjective(Objective[GrpoSettings]):
    """A unit is one completion, after its prompt."""

    data_kind = "prompts"
    settings_groups: ClassVar[SettingsGroups] = (RewardSettings,)
    logged_names = ("reward", "entropy", "answers", "answer_tokens", "cut_answers", "unscored_answers", "equal_groups")
    uses_dropout = False  # The completions were sampled without it.
    rollouts: RolloutShape

    def __init__(self, dataset: Dataset, sampler: Sampler, settings: GrpoSettings) -> None:
        super().__init__(dataset, sampler, settings)
        self.prompts = cast(Prompts, dataset.train)
        self.temperature = settings.temperature
        if type(self).main_metric is Objective.main_metric:
            self.main_metric = Metric("reward", higher_is_better=True, is_share=_rewards_are_shares(settings))
        longest = max(
            int(split.index["completion_start"].max(initial=0)) for split in (dataset.train, dataset.held_out)
        )
        self.rollouts = RolloutShape(
            longest, settings.num_generations, settings.max_completion_length, settings.sampling_batch_size
        )

    @cached_property
    def _aggregator(self) -> RewardAggregator:
        scorers = scoring.load(self.settings, self.context, ReplyLog(self.context.folder.grades))
        return RewardAggregator(scorers, self.settings.weights_of_rewards)

    def other_memory(self) -> OtherMemory:
        return OtherMemory(beside=scoring.judge_memory(self.settings, self.context))

    @classmethod
    def learning_rate_factor(cls, settings: GrpoSettings) -> float:
        return LEARNING_RATE_FACTOR

    def check_setup(self) -> None:
        for prompts in filter(len, (self.dataset.train, self.dataset.held_out)):
            scoring.check(self._aggregator.functions, self.dataset, prompts)
            _check_room_for_references(cast(Prompts, prompts), self.settings)

    def units(self, step: int) -> list[Unit]:
        """For the memory plan: the step as it would be if every completion had the greatest length."""
        return [
            Unit((Tokens.of(self.prompts.prompt(example), [number] * self.settings.max_completion_length),))
            for example in self.sampler.examples(step)
            for number in range(self.settings.num_generations)
        ]

    def batch(self, step: int, policy: Policy) -> Batch:
        settings = self.settings
        sampling = SamplingParams(settings.max_completion_length, settings.temperature, copies=settings.num_generations)
        groups = self._roll_out(policy, self.prompts, self.sampler.examples(step), sampling, step, step - 1)
        advantages = [aggregation.advantages(group.rewards) for group in groups]
        units = [
            Unit((Tokens.of(group.prompt, sample.ids),), CompletionInfo(float(reward), float(advantage)))
            for group, of_group in zip(groups, advantages, strict=True)
            for sample, reward, advantage in zip(group.samples, group.rewards, of_group, strict=True)
        ]
        samples = [sample for group in groups for sample in group.samples]
        sampled_tokens = sum(len(sample.ids) for sample in samples)
        logged: dict[str, Any] = self._summary(groups)
        logged["equal_groups"] = float(np.mean([not of_group.any() for of_group in advantages]))
        logged["entropy"] = sum(sample.entropy for sample in samples) / max(1, sampled_tokens)
        logged["tokens"] = sampled_tokens + sum(len(group.prompt) * len(group.samples) for group in groups)
        if self._logs_completions(step):
            with_signal = (group for group, of_group in zip(groups, advantages, strict=True) if of_group.any())
            logged["answers"] = rollout_groups.best_and_worst(next(with_signal, groups[0]))
        return Batch(self.before_step(units, policy), self.denominator(units), logged)

    def denominator(self, units: Sequence[Unit]) -> float:
        return max(1, super().denominator(units))

    def evaluate(self, policy: Policy, step: int) -> dict[str, float]:
        """The reward of each held-out prompt's likeliest completion."""
        prompts = cast(Prompts, self.dataset.held_out)
        sampling = SamplingParams(self.settings.max_completion_length)
        try:
            groups = self._roll_out(policy, prompts, list(range(len(prompts))), sampling, 0, step)
        except RewardError as error:
            raise RewardError(f"{error} That was on the held-out rows, which have one answer each.") from None
        summary = self._summary(groups)
        line = {"eval_loss": self.main_metric.to_loss(summary.get("reward", 0.0))}
        line |= {f"eval_{name}": value for name, value in summary.items()}
        rewards = np.concatenate([group.rewards for group in groups])
        scored = rewards[~np.isnan(rewards)]
        if len(scored) > 1:
            line["eval_loss_error"] = float(scored.std(ddof=1) / math.sqrt(len(scored)))
        for source, positions in self.dataset.by_source(prompts).items():
            if (reward := finite_mean(rewards[positions])) is not None:
                line[SOURCE_PREFIX + source] = self.main_metric.to_loss(reward)
        return line

    def progress_text(self, line: Line, tokens_per_second: float) -> str:
        reward = f"{line['reward']:.3f}" if "reward" in line else "none"
        return (
            f"reward {reward}  {line['answer_tokens']:.0f} tokens an answer  {line['cut_answers']:.0%} cut  "
            f"{line['equal_groups']:.0%} equal groups"
        )

    def _roll_out(
        self,
        policy: Policy,
        prompts: Prompts,
        examples: list[int],
        sampling: SamplingParams,
        step: int,
        steps_done: int,
    ) -> list[RolloutGroup]:
        seeds = [(self.settings.seed, step, example) for example in examples]
        epoch = steps_done / self.sampler.steps_per_epoch

        def reward(
            positions: range, samples: list[SampledCompletion], texts: list[str], is_stopping: Callable[[], bool]
        ) -> list[RolloutGroup]:
            context = ScoringContext(steps_done, self.sampler.steps, epoch, self.settings.reward_timeout, is_stopping)
            chosen = [examples[position] for position in positions]
            return self._rewarded(prompts, chosen, samples, texts, context, seeds[positions[0]])

        return policy.roll_out([prompts.prompt(example).tolist() for example in examples], seeds, sampling, reward)

    def _rewarded(
        self,
        prompts: Prompts,
        examples: list[int],
        samples: list[SampledCompletion],
        texts: list[str],
        context: ScoringContext,
        seed: Sequence[int],
    ) -> list[RolloutGroup]:
        """Each function is called once, with all these examples' completions."""
        size = len(samples) // len(examples)
        spans = [slice(start, start + size) for start in range(0, len(samples), size)]
        answers = []
        for example, span in zip(examples, spans, strict=True):
            row = reward_input(self.dataset, prompts, example)
            prompt_end = self.dataset.formatter.decode(prompts.prompt(example)[-PROMPT_END:].tolist())
            for text, sample in zip(texts[span], samples[span], strict=True):
                answers.append(functions.with_completion(row, prompt_end, text, sample.ids, sample.stopped))
        scores = self._aggregator.scores(answers, context, seed)
        return [
            RolloutGroup(
                prompt=np.array(prompts.prompt(example)),
                samples=samples[span],
                answers=answers[span],
                scores=scores[span],
                logged=context.metrics if span.start == 0 else {},
                extras={name: values[span] for name, values in context.extras.items()},
            )
            for example, span in zip(examples, spans, strict=True)
        ]

    def _summary(self, groups: list[RolloutGroup]) -> dict[str, float]:
        return rollout_groups.summary(groups, [function.name for function in self._aggregator.functions])

    def _logs_completions(self, step: int) -> bool:
        logged = self.settings.logging_steps
        interval = logged * math.ceil(self.sampler.steps / logged / STEPS_WITH_COMPLETIONS)
        return step in (logged, self.sampler.steps) or step % interval == 0


def _rewards_are_shares(settings: RewardSettings) -> bool:
    """A built-in reward gives 0 to 1."""
    weights = settings.weights_of_rewards
    return min(weights) >= 0 and sum(weights) <= 1 and not any(map(loading.names_user_code, settings.reward))


def _check_room_for_references(prompts: Prompts, settings: GrpoSettings) -> None:
    room = settings.max_completion_length
    if room != settings.default_of("max_completion_length") or settings.keeps(Legacy.UNCHECKED_LENGTHS):
        return
    lengths = prompts.index["completion_end"] - prompts.index["completion_start"]
    too_long = int((lengths > room).sum())
    if too_long and set(settings.reward) & set(WHOLE_REFERENCE):
        raise UsageError(
            f"{too_long:,} reference(s) have more than {room} tokens, so the right answer would be cut, and earn "
            f"nothing. Give --max_completion_length {lengths.max()} or more, or a lower one to give up on those rows."
        )
