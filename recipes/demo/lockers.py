"""The environment and the reward of `agent-demo`. Every episode draws new numbers, so none can be memorized."""

import random
import re


class Lockers:
    def reset(self, owner: str = "", **_row: object) -> None:
        self.owner = owner
        self.number = str(random.randrange(100, 1000))
        self.has_looked = False

    def look_up(self, name: str) -> str:
        """Get the number of a person's locker.

        Args:
            name: The person's first name.
        """
        if self.owner not in ("", name):
            raise LookupError(f"{name} has no locker.")
        self.has_looked = True
        return self.number

    def get_reward(self) -> float:
        return 0.25 * self.has_looked


def right_number(completions: list[list[dict[str, str]]], environments: list[Lockers], **_: object) -> list[float]:
    answers = (re.findall(r"\d+", messages[-1]["content"]) for messages in completions)
    return [0.75 * (numbers == [lockers.number]) for numbers, lockers in zip(answers, environments, strict=True)]
