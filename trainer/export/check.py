"""Run an export in llama.cpp. Compare its prompts with training's, and its completions with the trained model's."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from trainer.data.formats.messages import Message
from trainer.data.templates import escaping, tokenizer_setup
from trainer.errors import CheckError
from trainer.evaluation import metrics
from trainer.export import effect_kept, llama_server, prompt_layout
from trainer.export.cases import CHATS, Case
from trainer.export.conversion import FLOAT_TYPES, Conversion
from trainer.export.effect_kept import EffectShare, ServedCompletion
from trainer.export.llama_server import Server
from trainer.export.serving_format import ServingFormat
from trainer.export.weights import Weights
from trainer.inference.prompt_format import user
from trainer.model.loading import streamed
from trainer.runtime import console

TOP_TOKENS = 20  # The server reports the probabilities of so many at each position.
NEARLY_LOSSLESS = (*FLOAT_TYPES, "q8_0")
MAX_DIVERGENCE = 0.1  # For those types.
MIN_PROBABILITY = 1e-7
MAX_ADDED_TOKENS = 32  # The newest are checked.

Figures = dict[str, float | str | None]  # What `export --json` prints as `check`.


@dataclass(frozen=True)
class Check:
    conversion: Conversion
    cases: list[Case]
    max_new_tokens: int
    has_modelfile: bool

    def run(self, gguf: Path, start: Weights | None) -> Figures:
        """Return the figures, or raise `CheckError`. `start` is what the training began with, if that is known."""
        serving = self.conversion.serving
        console.say(f"Checking the export in llama.cpp, on {len(self.cases)} prompts.")
        reproducible = [case.messages for case in self.cases if _is_reproducible(case, serving)]
        context = max(len(case.prompt) for case in self.cases) + self.max_new_tokens + 1
        with llama_server.serving(self.conversion.tools.server, gguf, context) as server:
            for messages in (*CHATS, _chat_with_added_tokens(serving), *reproducible):
                _require_same_prompt(server, serving, messages, self.has_modelfile)
            _require_same_stops(server, serving, self.cases[0].prompt)
            completions = [_complete(server, serving, case.prompt, self.max_new_tokens) for case in self.cases]

        costs, trained_log_probs = _against_unquantized(self.conversion.weights, serving, self.cases, completions)
        self._require_same_model(costs["kl_divergence"])
        stop_rate = fmean(completion.stopped for completion in completions)
        if not stop_rate and not serving.prompt_format.continues_text:
            raise CheckError(
                f"No answer ended within {self.max_new_tokens} tokens. Train for longer, or raise --max_new_tokens."
            )
        effect = None
        if start:
            effect = effect_kept.measure(self.conversion, gguf, start, completions, trained_log_probs, context)
        if effect:
            self._require_effect(effect)
        return {
            "prompts": len(self.cases),
            "stop_rate": stop_rate,
            "other_prompts": len(self.cases) - len(reproducible),
            **costs,
            "effect_kept": effect.value if effect else None,
            "effect_margin": effect.margin if effect else None,
            "effect_measured_on": effect.measured_on if effect else None,
        }

    def _require_same_model(self, measured: float) -> None:
        quantization = self.conversion.quantization
        if quantization in NEARLY_LOSSLESS and not measured <= MAX_DIVERGENCE:  # NaN fails too.
            raise CheckError(
                "llama.cpp computes another model: its KL divergence from the original is "
                f"{measured:.2f}, and {quantization} explains at most {MAX_DIVERGENCE}."
            )

    def _require_effect(self, effect: EffectShare) -> None:
        if not effect.is_lost:
            return
        quantization = self.conversion.quantization
        finer = "f32" if quantization in FLOAT_TYPES else "f16"
        advice = "llama.cpp computes another model." if quantization == finer else f"Give --quantization {finer}."
        raise CheckError(
            f"As {quantization}, the model has {max(0, effect.value):.0%} of what the training changed. {advice}"
        )


def _chat_with_added_tokens(serving: ServingFormat) -> list[Message]:
    turn_tokens = serving.formatter.sanitizer.escaper.tokens
    tokens = [token for token in serving.added_tokens if token not in turn_tokens]
    return [user(f"Tokens{''.join(tokens[-MAX_ADDED_TOKENS:])}.")]


def _is_reproducible(case: Case, serving: ServingFormat) -> bool:
    """Whether a client that sends the row's messages gets training's prompt."""
    if not prompt_layout.is_plain(case.messages):
        return False
    if escaping.ESCAPE in serving.prompt_format.text(case.messages):
        return False  # A message spells a turn token, and no server can keep that as text.
    return serving.prompt_format.ids(case.messages) == case.prompt


def _require_same_prompt(server: Server, serving: ServingFormat, messages: list[Message], for_ollama: bool) -> None:
    expected = serving.prompt_format.ids(messages)
    prompts = {"the GGUF's template": server.ask("/apply-template", messages=messages)["prompt"]}
    if for_ollama:
        prompts["the Modelfile's template"] = serving.layout.render(messages)
    for origin, text in prompts.items():
        ids = server.ids(text)
        if ids == expected:
            continue
        position = next(index for index, (ours, theirs) in enumerate(zip_longest(expected, ids)) if ours != theirs)
        around = slice(max(0, position - 2), position + 4)
        served = serving.tokenizer.convert_ids_to_tokens(ids[around])
        trained = serving.tokenizer.convert_ids_to_tokens(expected[around])
        raise CheckError(
            f"The prompt differs from training's at token {position + 1}: {origin} and llama.cpp's tokenizer give "
            f"{served}, and training had {trained}."
        )


def _require_same_stops(server: Server, serving: ServingFormat, prompt: list[int]) -> None:
    """The server must stop at each stop token, and not at a token between the reasoning and the answer."""

    def stops_at(token: int) -> bool:
        return server.complete(prompt, 2, logit_bias=[[token, 1000]])["stop_type"] == "eos"

    for token in serving.stop_ids:
        if not stops_at(token):
            name = serving.tokenizer.convert_ids_to_tokens(token)
            raise CheckError(f"llama.cpp doesn't stop at {name}, which ends an answer in training.")
    if not serving.chat_template:
        return
    for name in serving.chat_template.reasoning_tokens:
        inner = tokenizer_setup.single_token(serving.tokenizer, name)
        if inner is not None and inner not in serving.stop_ids and stops_at(inner):
            raise CheckError(f"llama.cpp stops at {name}, after which the answer is still to come.")


def _complete(server: Server, serving: ServingFormat, prompt: list[int], max_new_tokens: int) -> ServedCompletion:
    reply = server.complete(prompt, max_new_tokens, n_probs=TOP_TOKENS, stop=serving.spelled_stops)
    ids = reply["tokens"]
    log_probs = {}
    position = -1
    for entry in reply.get("completion_probabilities", ()):  # It has none for a token that ends inside a character.
        position = ids.index(entry["id"], position + 1)
        log_probs[position] = llama_server.log_probs_of(entry)
    return ServedCompletion(prompt, ids, reply["stop_type"] != "limit", log_probs)


def _against_unquantized(
    weights: Weights, serving: ServingFormat, cases: list[Case], completions: list[ServedCompletion]
) -> tuple[dict[str, float], Tensor]:
    """Teacher-force the trained model on each completion. If it finds every token the likeliest, it gives the same.

    Also return its log-probabilities of the tokens that the effect is measured on.
    """
    agreements: list[list[bool]] = []  # [cases, tokens]
    divergences = []
    matches = []
    unquantized_matches = []
    measured = []
    with streamed.reading(weights.open().model) as logits_of:
        for case, completion in zip(cases, completions, strict=True):
            log_probs = effect_kept.teacher_forced(logits_of, case.prompt, completion.ids)
            measured.append(completion.select_measured(log_probs))
            agreements.append((log_probs.argmax(1) == torch.tensor(completion.ids)).tolist())
            divergences += [divergence(top, log_probs[position]) for position, top in completion.log_probs.items()]
            if not case.reference:
                continue
            matches.append(_exact_match(serving, case, completion))
            if all(agreements[-1]):
                unquantized_matches.append(matches[-1])
            else:
                likeliest = effect_kept.teacher_forced(logits_of, case.prompt, case.reference).argmax(1)
                unquantized_matches.append(likeliest.tolist() == case.reference)
    costs = {
        "same_answers": fmean(map(all, agreements)),
        "top_token_agreement": fmean(agrees for of_case in agreements for agrees in of_case),
        "kl_divergence": fmean(divergences or [0]),
    }
    if matches:
        costs["exact_match"] = fmean(matches)
        costs["unquantized_exact_match"] = fmean(unquantized_matches)
    return costs, torch.cat(measured)


def _exact_match(serving: ServingFormat, case: Case, completion: ServedCompletion) -> float:
    def decode(ids: list[int]) -> str:
        return serving.tokenizer.decode([token for token in ids if token not in serving.stop_ids]).strip()

    scores = metrics.score(decode(completion.ids), decode(case.reference), completion.stopped, case.options)
    return scores["exact_match"]


def divergence(served: dict[int, float], expected: Tensor) -> float:
    """KL(served || expected) over the server's top tokens, with all the others as one."""
    ps = [math.exp(log_prob) for log_prob in served.values()]
    qs = [math.exp(expected[token]) for token in served]
    ps.append(1 - sum(ps))
    qs.append(1 - sum(qs))
    terms = (p * math.log(p / max(q, MIN_PROBABILITY)) for p, q in zip(ps, qs, strict=True) if p > MIN_PROBABILITY)
    return max(0, sum(terms))
