"""Play the episodes of some prompts, for `grpo` and for `eval`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainer.agents.call_format import as_plain_text
from trainer.agents.episodes import Episode, Episodes
from trainer.agents.toolbox import Toolbox
from trainer.data.dataset import Dataset
from trainer.data.formats import asking
from trainer.data.store.kinds import Prompts
from trainer.data.tokenization.encoder import Encoded
from trainer.data.tokenization.prompts import PromptEncoder
from trainer.errors import RewardError
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams, Turns
from trainer.rewards import aggregation
from trainer.rewards.calls import RewardInput
from trainer.rewards.rows import reward_input
from trainer.settings.groups.data import DataSettings

SampleEpisodes = Callable[[Sequence[Prompt], SamplingParams, Turns], list[SampledCompletion]]


class Played(NamedTuple):
    prompt: list[int]
    sample: SampledCompletion
    answer: RewardInput


@dataclass(frozen=True)
class Player:
    toolbox: Toolbox
    dataset: Dataset
    examples: Prompts

    def play(
        self,
        generator: Generator,
        seeds: Sequence[tuple[int, Sequence[int]]],
        sampling: SamplingParams,
        sample: SampleEpisodes | None = None,
    ) -> list[Played]:
        """`seeds` has the positions of some examples, each with its seed. A group's environments get the same one."""
        chosen = [(position, seed) for position, seed in seeds for _ in range(sampling.copies)]
        started = [
            Episode(reward_input(self.dataset, self.examples, position), aggregation.combined_seed(seed))
            for position, seed in chosen
        ]
        with Episodes(self.toolbox, self.dataset.formatter, generator.turn_text, generator.between_tokens) as episodes:
            observations = episodes.begin(started)
            prompts = [
                Prompt(self._prompt_ids(position, observation), seed)
                for (position, seed), observation in zip(chosen, observations, strict=True)
            ]
            for number, (episode, observation) in enumerate(zip(started, observations, strict=True)):
                episode.row = episode.row._replace(prompt=_with_observation(episode.row.prompt, observation))
                episodes.note_prompt(number, prompts[number].ids)
            samples = (sample or generator.episodes)(*_grouped(prompts, sampling), episodes)
            answers = episodes.finish()
        return [
            Played(list(prompt.ids), sampled, answer._replace(ids=sampled.ids))
            for prompt, sampled, answer in zip(prompts, samples, answers, strict=True)
        ]

    def _prompt_ids(self, position: int, observation: str) -> list[int]:
        if not observation:
            return self.examples.prompt(position).tolist()
        dataset = self.dataset
        chat = dataset.chat(self.examples, position)
        chat = replace(chat, messages=_with_observation(chat.messages, observation))
        encoder = PromptEncoder(dataset.formatter, DataSettings(), dataset.position_limit)
        (outcome,) = encoder.encode([asking.as_example(chat, as_pair=False)])
        if not (isinstance(outcome, Encoded) and outcome.ids):
            raise RewardError(f"--environment: what reset returned can't be part of the prompt: {outcome}.")
        return outcome.prompt


def _with_observation(prompt: Any, observation: str) -> Any:
    """As in TRL, it follows the last message's text."""
    if not isinstance(prompt, list):
        return prompt + observation
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + as_plain_text(observation)}]


def _grouped(prompts: list[Prompt], sampling: SamplingParams) -> tuple[list[Prompt], SamplingParams]:
    """A group shares its prompt, unless its environments have added different things."""
    copies = sampling.copies
    if all(prompt.ids == prompts[number - number % copies].ids for number, prompt in enumerate(prompts)):
        return prompts[::copies], sampling
    apart = [prompt._replace(seed=(*prompt.seed, number % copies)) for number, prompt in enumerate(prompts)]
    return apart, replace(sampling, copies=1)
