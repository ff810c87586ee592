"""Run an export in llama.cpp, and compare its prompts with training's and its answers with the unquantized model's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from trainer import console
from trainer.data.messages import Message
from trainer.errors import CheckError
from trainer.model import load, streamed
from trainer.model.source import ModelSource
from trainer.scoring import answers
from trainer.serving import layout, llama_server
from trainer.serving.cases import CHATS, Case
from trainer.serving.llama_server import Server
from trainer.serving.target import Target

LIKELIEST = 20  # Tokens whose probabilities the server reports at each position.
NEARLY_LOSSLESS, MOST_DIVERGENCE = ("f32", "f16", "bf16", "q8_0"), 0.1


@dataclass
class Served:
    ids: list[int]  # With the stop token, if there is one.
    stopped: bool
    log_probs: dict[int, dict[int, float]]  # By position in the answer, and by token.


def run(
    program: Path, gguf: Path, unquantized: ModelSource, target: Target, cases: list[Case], most: int, quantization: str
) -> dict[str, Any]:
    """Return the figures, or raise `CheckError`."""
    console.say(f"Checking the export in llama.cpp, on {len(cases)} prompts.")
    context = max(len(case.prompt) for case in cases) + most + 1
    chats = [case.messages for case in cases if layout.is_plain(case.messages)]
    with llama_server.serving(program, gguf, context) as server:
        for messages in (*CHATS, _with_added_tokens(target), *chats):
            _require_same_prompt(server, target, messages)
        _require_stop(server, target, cases[0].prompt)
        served = [_answer(server, target, case.prompt, most) for case in cases]
    found: dict[str, Any] = {"prompts": len(cases), "stop_rate": fmean(answer.stopped for answer in served)}
    found["other_prompts"] = sum(not _is_reproduced(case, target) for case in cases)
    with streamed.reading(load.whole(unquantized)) as logits_of:
        found |= _against_unquantized(logits_of, target, cases, served)
    if quantization in NEARLY_LOSSLESS and not found["kl_divergence"] <= MOST_DIVERGENCE:
        raise CheckError(
            f"llama.cpp computes another model: its KL divergence from the original is {found['kl_divergence']:.2f}, "
            f"and {quantization} explains at most {MOST_DIVERGENCE}."
        )
    if not found["stop_rate"] and not target.format.continues_text:
        raise CheckError(f"No answer ended within {most} tokens. Train for longer, or raise --max_new_tokens.")
    return found


def _with_added_tokens(target: Target) -> list[Message]:
    return [{"role": "user", "content": "".join(["Tokens", *target.added_tokens[-32:], "."])}]


def _is_reproduced(case: Case, target: Target) -> bool:
    """Whether a client that sends the row's messages gets training's prompt from both servers."""
    is_plain = layout.is_plain(case.messages)
    return is_plain and target.format.ids(case.messages) == case.prompt and target.fits_ollama(case.messages)


def _require_same_prompt(server: Server, target: Target, messages: list[Message]) -> None:
    expected = target.format.ids(messages)
    prompts = {"the GGUF's template": server.ask("/apply-template", messages=messages)["prompt"]}
    if target.fits_ollama(messages) or not target.limits_explain(messages):
        prompts["the Modelfile's template"] = target.layout.render(messages)
    for origin, text in prompts.items():
        if (ids := server.ids(text)) != expected:
            at = next(
                at for at, pair in enumerate(zip([*ids, -1], [*expected, -2], strict=False)) if pair[0] != pair[1]
            )
            tokens = target.format.formatter.tokenizer.convert_ids_to_tokens
            served, trained = (tokens(own[max(0, at - 2) : at + 4]) for own in (ids, expected))
            raise CheckError(
                f"The prompt differs from training's at token {at + 1}: {origin} and llama.cpp's tokenizer give "
                f"{served}, and training had {trained}."
            )


def _require_stop(server: Server, target: Target, prompt: list[int]) -> None:
    """Make the model write each stop token, and see that the server ends the answer there."""
    for token in target.stop_ids:
        if server.complete(prompt, 2, logit_bias=[[token, 1000]])["stop_type"] != "eos":
            name = target.format.formatter.tokenizer.convert_ids_to_tokens(token)
            raise CheckError(f"llama.cpp doesn't stop at {name}, which ends an answer in training.")


def _answer(server: Server, target: Target, prompt: list[int], most: int) -> Served:
    reply = server.complete(prompt, most, n_probs=LIKELIEST, stop=target.spelled_stops)
    positions, log_probs = iter(enumerate(reply["tokens"])), {}
    for entry in reply.get("completion_probabilities", ()):  # It has none for a token that ends inside a character.
        at = next(at for at, token in positions if token == entry["id"])
        log_probs[at] = {own["id"]: own["logprob"] for own in entry["top_logprobs"] if own["logprob"] is not None}
    return Served(reply["tokens"], reply["stop_type"] != "limit", log_probs)


def _against_unquantized(
    logits_of: Callable[[torch.Tensor], torch.Tensor], target: Target, cases: list[Case], served: list[Served]
) -> dict[str, float]:
    """The unquantized model reads each answer. Where it finds every token the likeliest, it gives the same answer."""

    def read(prompt: list[int], answer: list[int]) -> tuple[torch.Tensor, list[bool]]:
        logits = logits_of(torch.tensor([prompt + answer[:-1]]))[len(prompt) - 1 :]
        return logits.log_softmax(1), (logits.argmax(1) == torch.tensor(answer)).tolist()

    def text(ids: list[int]) -> str:
        return target.format.formatter.tokenizer.decode([token for token in ids if token not in target.stop_ids])

    agreements, divergences, same, matches = [], [], [], []
    for case, answer in zip(cases, served, strict=True):
        log_probs, agrees = read(case.prompt, answer.ids)
        agreements += agrees
        divergences += [_divergence(own, log_probs[at]) for at, own in answer.log_probs.items()]
        same.append(all(agrees))
        if case.reference:
            scores = answers.score(text(answer.ids).strip(), text(case.reference).strip(), answer.stopped, case.options)
            match = scores["exact_match"]
            matches.append((match, match if same[-1] else all(read(case.prompt, case.reference)[1])))
    found = {"same_answers": fmean(same), "top_token_agreement": fmean(agreements)}
    found["kl_divergence"] = fmean(divergences or [0])
    for name, values in zip(("exact_match", "unquantized_exact_match"), zip(*matches, strict=True), strict=False):
        found[name] = fmean(values)
    return found


def _divergence(served: dict[int, float], expected: torch.Tensor) -> float:
    """The KL divergence over the server's likeliest tokens, with all the others as one."""
    pairs = [(math.exp(value), math.exp(expected[token])) for token, value in served.items()]
    pairs.append((1 - sum(own for own, _ in pairs), 1 - sum(other for _, other in pairs)))
    return max(0, sum(own * math.log(own / max(other, 1e-7)) for own, other in pairs if own > 1e-7))
