"""`--forgetting`: which of some general questions the base could answer, and the trained model no longer can."""

from pathlib import Path
from typing import NamedTuple

from trainer.evaluation import metrics
from trainer.evaluation.measurement import Scores
from trainer.inference.prompt_format import PromptFormat, user
from trainer.model.generation.generator import Generator
from trainer.model.runner import ModelRunner
from trainer.reporting import intervals
from trainer.reporting.intervals import Ratio
from trainer.rewards import parsing
from trainer.storage import files

QUESTIONS = Path(__file__).with_name("general_questions.json")  # Model-written. Each has its right answers.
MOST_TOKENS = 48
MOST_REASONING_TOKENS = 1024


class Reply(NamedTuple):
    question: str
    text: str
    is_right: bool


def ask(runner: ModelRunner, prompt_format: PromptFormat) -> list[Reply]:
    """A reply is right if it has a right answer's words, in their order."""
    questions: dict[str, list[str]] = files.read_json(QUESTIONS)
    texts = [f"Question: {text}\nAnswer:" if prompt_format.continues_text else text for text in questions]
    template = prompt_format.formatter.template
    most = MOST_REASONING_TOKENS if prompt_format.is_chat and template and template.reasoning_format else MOST_TOKENS
    generator = Generator.of(runner, prompt_format.formatter)
    completions = generator.greedy([prompt_format.ids([user(text)]) for text in texts], most)
    replies = []
    for (question, right_answers), completion in zip(questions.items(), completions, strict=True):
        text = parsing.without_reasoning(completion.text)
        replies.append(Reply(question, text, any(_spaced(right) in _spaced(text) for right in right_answers)))
    return replies


def _spaced(text: str) -> str:
    return f" {' '.join(metrics.words(text))} "


def compare(before: list[Reply], after: list[Reply]) -> Scores:
    base, tuned = (Ratio.mean([reply.is_right for reply in replies]) for replies in (before, after))
    pairs = list(zip(before, after, strict=True))
    return {
        "questions": len(pairs),
        "before": base.value,
        "after": tuned.value,
        "difference": tuned.value - base.value,
        "interval": intervals.of_difference(base, tuned),
        "gained": sum(new.is_right and not old.is_right for old, new in pairs),
        "lost": [
            {"question": old.question, "before": old.text, "after": new.text}
            for old, new in pairs
            if old.is_right and not new.is_right
        ],
    }
