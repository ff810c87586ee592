"""A conversation in which the model may call tools before it answers."""

from collections.abc import Callable
from typing import Any

from trainer.agents import summary
from trainer.agents.call_format import as_plain_text
from trainer.agents.episodes import Episode, Episodes
from trainer.agents.toolbox import Toolbox
from trainer.data.formats.messages import Message
from trainer.inference.chat import ChatSession, OnText
from trainer.inference.prompt_format import assistant, user
from trainer.model.generation.episode_scheduler import all_results
from trainer.model.generation.requests import DecodedCompletion
from trainer.rewards.calls import RewardInput
from trainer.runtime import console


class ToolChatSession(ChatSession):
    """One environment lasts for the whole conversation."""

    def __init__(self, toolbox: Toolbox, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._episodes = Episodes(toolbox, self._format.formatter, self._generator.turn_text)

    def clear(self) -> None:
        super().clear()
        self._episodes.close()

    def reply(self, text: str, on_text: OnText, is_interrupted: Callable[[], bool]) -> DecodedCompletion:
        if not self._episodes.all:
            row = RewardInput([user(text)], "", "", {}, "the first turn, which has a `prompt` and no other column")
            (observation,) = self._episodes.begin([Episode(row, self._seed)])
            text += as_plain_text(observation)
        return super().reply(text, on_text, is_interrupted)

    def _complete(
        self, prompt: list[int], _on_text: OnText, is_interrupted: Callable[[], bool]
    ) -> tuple[DecodedCompletion, list[Message]]:
        """Nothing is shown while it is written, since a turn may yet become a call."""
        episodes = self._episodes
        (episode,) = episodes.all
        episode.messages = []
        episodes.note_prompt(0, prompt)
        while True:
            shown = len(episode.messages)
            ids = self._sample(prompt, lambda _: None, is_interrupted) if len(prompt) < self._positions else []
            completion = self._generator.decode(ids)
            if not episodes.end_turn(0, ids, completion.stopped):
                return completion._replace(stopped=episode.is_over), [
                    *episode.messages[:-1],
                    assistant(completion.text),
                ]
            prompt = [*prompt, *ids, *all_results(episodes, 1, lambda: None)[0]]
            for message in episode.messages[shown:]:
                console.say("\n".join(summary.lines(message)))
