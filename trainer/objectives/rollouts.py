"""The base of every objective on sampled answers. A step samples and rewards a group of completions per prompt.

advantage = (reward - the group's mean) / the group's standard deviation
loss      = sum over completions of loss(completion) / sampled tokens
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import numpy as np

from trainer.agents import summary as episode_summary
from trainer.agents import toolbox
from trainer.agents.toolbox import Toolbox
from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.data.store.examples import Tokens
from trainer.data.store.kinds import Prompts
from trainer.errors import RewardError, UsageError
from trainer.model.generation.generator import Generator
from trainer.model.generation.playing import Played, Player
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.objectives import groups as rollout_groups
from trainer.objectives import scoring
from trainer.objectives.base import Batch, Objective, OtherMemory, Policy, RolloutShape, SettingsGroups, Unit
from trainer.objectives.episode_record import EpisodeRecord
from trainer.objectives.groups import RolloutGroup, finite_mean
from trainer.objectives.preference import LEARNING_RATE_FACTOR
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import aggregation, functions, parsing
from trainer.rewards.aggregation import RewardAggregator
from trainer.rewards.calls import ScoringContext
from trainer.rewards.functions import EnvironmentReward
from trainer.rewards.rows import reward_input
from trainer.run.metrics import Line
from trainer.run.scores import SOURCE_PREFIX, Metric
from trainer.settings.commands.grpo import GrpoSettings, RewardSettings
from trainer.settings.legacy import Legacy
from trainer.user_code import loading

if TYPE_CHECKING:
    from trainer.model.generation.remote_sampler import RemoteSampler
    from trainer.objectives.server_sampling import ServerSampling

WHOLE_REFERENCE = ("exact_match", "json_fields")  # Only a completion as long as its reference earns all of these.
STEPS_WITH_COMPLETIONS = 20  # About this many steps log a group's best and worst.


class CompletionInfo(NamedTuple):
    """A unit's `extra`."""

    reward: float  # NaN if every function abstained.
    advantage: float
    reference: np.ndarray | None = None  # The starting model's log-probability of each token.
    sampler: np.ndarray | None = None  # A server's, if it did the sampling.


class RolloutObjective(Objective[GrpoSettings]):
    """A unit is one completion, after its prompt."""

    data_kind = "prompts"
    settings_groups: ClassVar[SettingsGroups] = (RewardSettings,)
    logged_names = (
        "reward",
        "entropy",
        "answers",
        "answer_tokens",
        "cut_answers",
        "unscored_answers",
        "equal_groups",
        "turns",
        "tool_calls",
        "tool_errors",
    )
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
        weights = list(self.settings.weights_of_rewards)
        if self._toolbox and (name := self._toolbox.definitions.reward_name):
            scorers.append(EnvironmentReward(name))
            weights.append(1.0)
        return RewardAggregator(scorers, weights)

    @cached_property
    def _toolbox(self) -> Toolbox | None:
        return toolbox.of(self.settings)

    @cached_property
    def _record(self) -> EpisodeRecord:
        return EpisodeRecord((self.context.replayed or self.context.folder).episodes)

    @cached_property
    def _server(self) -> "ServerSampling":
        from trainer.objectives.server_sampling import ServerSampling

        return ServerSampling(self.settings, self.context.folder, self.dataset.formatter)

    def other_memory(self) -> OtherMemory:
        return OtherMemory(beside=scoring.judge_memory(self.settings, self.context))

    @classmethod
    def learning_rate_factor(cls, settings: GrpoSettings) -> float:
        return LEARNING_RATE_FACTOR

    def check_setup(self) -> None:
        if not any(self._aggregator.weights):
            raise UsageError("There is no reward. Give --reward, or the environment a method get_reward.")
        for prompts in filter(len, (self.dataset.train, self.dataset.held_out)):
            scoring.check(self._aggregator.functions, self.dataset, prompts, self._toolbox)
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
            Unit((sample.after(prompt),), CompletionInfo(float(reward), float(advantage), sampler=_log_probs(sample)))
            for group, of_group in zip(groups, advantages, strict=True)
            for prompt, sample, reward, advantage in zip(
                group.prompts, group.samples, group.rewards, of_group, strict=True
            )
        ]
        samples = [sample for group in groups for sample in group.samples]
        sampled_tokens = sum(sample.sampled_tokens for sample in samples)
        logged: dict[str, Any] = self._summary(groups)
        logged["equal_groups"] = float(np.mean([not of_group.any() for of_group in advantages]))
        logged["entropy"] = sum(sample.entropy for sample in samples) / max(1, sampled_tokens)
        logged["tokens"] = sum(len(unit.sequences[0].ids) for unit in units)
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
        calls = f"{line['tool_calls']:.1f} tool calls  {line['tool_errors']:.1f} failed  " if "turns" in line else ""
        return (
            f"reward {reward}  {calls}{line['answer_tokens']:.0f} tokens an answer  {line['cut_answers']:.0%} cut  "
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
        """`step` is 0 for the held-out prompts."""
        seeds = [(self.settings.seed, step, example) for example in examples]
        epoch = steps_done / self.sampler.steps_per_epoch

        def reward(positions: range, played: list[Played], is_stopping: Callable[[], bool]) -> list[RolloutGroup]:
            context = ScoringContext(steps_done, self.sampler.steps, epoch, self.settings.reward_timeout, is_stopping)
            return self._rewarded(played, sampling.copies, context, seeds[positions[0]])

        def reward_turns(
            positions: range, samples: list[SampledCompletion], texts: list[str], is_stopping: Callable[[], bool]
        ) -> list[RolloutGroup]:
            chosen = [examples[position] for position in positions]
            return reward(positions, self._as_played(prompts, chosen, samples, texts), is_stopping)

        uses_server = bool(self.settings.sampler_endpoint and step)  # The held-out scores are of our own model.
        if not (self._toolbox or uses_server):
            ids = [prompts.prompt(example).tolist() for example in examples]
            return policy.roll_out(ids, seeds, sampling, reward_turns)

        # What a tool or a server answers may never come again, so it is recorded.
        name = f"step-{step}" if step else f"{'result' if policy.is_result else 'held_out'}-{steps_done}"
        if self.context.replayed:
            return self._record.read(name)
        with self._server.lending(policy) if uses_server else nullcontext() as server:
            sample = partial(self._play, prompts, list(zip(examples, seeds, strict=True)), sampling, server)
            groups = policy.play(len(examples), sampling.copies, sample, reward)
        if policy.ranks.is_rank_0:
            self.context.folder.require_held()
            self._record.write(name, groups)
        return groups

    def _play(
        self,
        prompts: Prompts,
        seeded: Sequence[tuple[int, Sequence[int]]],
        sampling: SamplingParams,
        server: "RemoteSampler | None",
        positions: range,
        generator: Generator,
    ) -> list[Played]:
        """With tools, on a server, or both."""
        chosen = [seeded[position] for position in positions]
        if server:
            server = replace(server, stop_ids=generator.stop_ids, between_tokens=generator.between_tokens)
        if self._toolbox:
            player = Player(self._toolbox, self.dataset, prompts)
            return player.play(generator, chosen, sampling, server.episodes if server else None)
        assert server
        samples = server.episodes([Prompt(prompts.prompt(each).tolist(), seed) for each, seed in chosen], sampling)
        texts = list(map(generator.scored_text, samples))
        return self._as_played(prompts, [example for example, _ in chosen], samples, texts)

    def _as_played(
        self, prompts: Prompts, examples: list[int], samples: list[SampledCompletion], texts: list[str]
    ) -> list[Played]:
        """Episodes of one turn. Each example's samples follow each other."""
        played = []
        repeated = np.repeat(examples, len(samples) // len(examples)).tolist()
        for example, sample, text in zip(repeated, samples, texts, strict=True):
            prompt = prompts.prompt(example).tolist()
            opened = parsing.marker_after(prompt, self.dataset.formatter.decode)
            row = reward_input(self.dataset, prompts, example)
            answer = functions.with_completion(row, opened, text, sample.ids, sample.stopped)
            played.append(Played(prompt, sample, answer))
        return played

    def _rewarded(
        self, played: list[Played], size: int, context: ScoringContext, seed: Sequence[int]
    ) -> list[RolloutGroup]:
        """Each function is called once, with all these groups' completions."""
        scores = self._aggregator.scores([each.answer for each in played], context, seed)
        spans = [slice(start, start + size) for start in range(0, len(played), size)]
        return [
            RolloutGroup(
                prompts=[np.array(each.prompt) for each in played[span]],
                samples=[each.sample for each in played[span]],
                answers=[each.answer._replace(environment=None) for each in played[span]],
                scores=scores[span],
                logged=context.metrics if span.start == 0 else {},
                extras={name: values[span] for name, values in context.extras.items()},
            )
            for span in spans
        ]

    def _summary(self, groups: list[RolloutGroup]) -> dict[str, float]:
        summary = rollout_groups.summary(groups, [function.name for function in self._aggregator.functions])
        if self._toolbox:
            summary |= episode_summary.means([each for group in groups for each in group.answers], self._toolbox.names)
        return summary

    def _logs_completions(self, step: int) -> bool:
        logged = self.settings.logging_steps
        interval = logged * math.ceil(self.sampler.steps / logged / STEPS_WITH_COMPLETIONS)
        return step in (logged, self.sampler.steps) or step % interval == 0


def _log_probs(sample: SampledCompletion) -> np.ndarray | None:
    return np.array(sample.log_probs) if sample.log_probs else None


def _rewards_are_shares(settings: RewardSettings) -> bool:
    """A built-in reward gives 0 to 1."""
    weights = settings.weights_of_rewards
    return (
        not settings.environment
        and min(weights) >= 0
        and sum(weights) <= 1
        and not any(map(loading.names_user_code, settings.reward))
    )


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
