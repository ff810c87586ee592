"""What is shown of episodes: their turns, their tools' calls and errors, and their text."""

import json
from collections import Counter
from collections.abc import Sequence

from trainer.agents.episodes import MALFORMED, UNKNOWN
from trainer.data.formats.messages import Message
from trainer.rewards.calls import RewardInput


def counts(episode: RewardInput, tools: Sequence[str]) -> dict[str, float]:
    calls = Counter(name for name, _ in episode.tool_calls)
    errors = Counter(name for name, has_failed in episode.tool_calls if has_failed)
    return {
        "turns": sum(message["role"] == "assistant" for message in episode.messages),
        "tool_calls": calls.total(),
        "tool_errors": errors.total(),
        **{f"tool_calls/{name}": calls[name] for name in tools},
        **{f"tool_errors/{name}": errors[name] for name in (*tools, UNKNOWN, MALFORMED)},
    }


def means(episodes: Sequence[RewardInput], tools: Sequence[str]) -> dict[str, float]:
    by_episode = [counts(episode, tools) for episode in episodes]
    return {name: sum(each[name] for each in by_episode) / len(by_episode) for name in by_episode[0]}


def lines(message: Message) -> list[str]:
    if message["role"] == "tool":
        return [f"← {message['content']}"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"→ {each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    return [message["content"], *calls] if message["content"] else calls
