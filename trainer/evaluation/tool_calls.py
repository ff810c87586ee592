"""Score the calls in supervised rows: at each turn that calls tools, does the model make the same calls?"""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainer.agents.call_format import Call, CallFormat
from trainer.data.templates.formatter import Formatter
from trainer.evaluation.measurement import Measurement
from trainer.evaluation.spec import EvalData
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.reporting.intervals import Ratio
from trainer.rewards import parsing
from trainer.settings.commands.evaluate import EvalSettings

ROOM = 1.5  # Times the longest reference.


class CallingTurn(NamedTuple):
    prompt: list[int]
    opened: str  # The marker of reasoning that the prompt has begun.
    length: int
    calls: list[Call]


def measure(generator: Generator, data: EvalData, settings: EvalSettings) -> Measurement:
    formatter = data.dataset.formatter
    if data.dataset.kind != "supervised" or not formatter.template or formatter.prompt_template is not None:
        return Measurement()
    call_format = CallFormat(formatter)
    turns = list(_calling_turns(data, formatter, call_format)) if call_format.marker else []
    if not turns:
        return Measurement()
    room = max(settings.max_new_tokens, math.ceil(ROOM * max(turn.length for turn in turns)))
    samples = generator.sample_by_length(
        [Prompt(turn.prompt) for turn in turns], SamplingParams(room), settings.per_device_eval_batch_size
    )
    names = []
    arguments = []
    for turn, sample in zip(turns, samples, strict=True):
        calls = call_format.parse(sample.ids, None, turn.opened).calls if sample.stopped else []
        names.append(_names(calls) == _names(turn.calls))
        arguments.append(_whole(calls) == _whole(turn.calls))
    return Measurement({"tool_name": Ratio.mean(names), "tool_arguments": Ratio.mean(arguments)})


def _calling_turns(data: EvalData, formatter: Formatter, call_format: CallFormat) -> Iterator[CallingTurn]:
    for position in range(len(data.examples)):
        ids, trained = data.examples[position]
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            turn = ids[start:end].tolist()
            if start > 1 and call_format.marker in formatter.decode(turn):
                prompt = ids[:start].tolist()
                opened = parsing.marker_after(prompt, formatter.decode)
                if calls := call_format.parse(turn, None, opened).calls:
                    yield CallingTurn(prompt, opened, len(turn), calls)


def _names(calls: list[Call]) -> list[str]:
    return sorted(call["function"]["name"] for call in calls)


def _whole(calls: list[Call]) -> list[str]:
    """The order of calls and of keys doesn't count, and 2.0 is 2."""
    functions = json.loads(json.dumps([call["function"] for call in calls]), parse_int=float)
    return sorted(json.dumps(function, sort_keys=True) for function in functions)
