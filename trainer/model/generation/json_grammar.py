"""Hold a completion to a JSON schema, with llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, hf
from transformers import PreTrainedTokenizerBase

from trainer.errors import UsageError

SPACING = r"[ \t\n]{1,16}"  # Whatever the model has learned, but not without end.


class JsonGrammar:
    """Implements `requests.Grammar`."""

    def __init__(self, schema: dict[str, Any], tokenizer: PreTrainedTokenizerBase, stop_id: int) -> None:
        schema = schema | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": SPACING}}
        grammar = LLMatcher.grammar_from_lark(f'start: " "? object\nobject: %json {json.dumps(schema)}')
        try:
            self.tokenizer = hf.from_tokenizer(tokenizer, eos_token=stop_id)
        except ValueError as error:
            raise UsageError(f"This tokenizer can't be held to JSON ({error}). Give --classes false.") from None
        self._start = LLMatcher(self.tokenizer, grammar, log_level=0)

    def start(self) -> "_Matcher":
        return _Matcher(self._start.deep_copy())


class _Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8) > 0

    def take(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise UsageError(f"The answer can't be held to JSON: {self._matcher.get_error()} Give --classes false.")
