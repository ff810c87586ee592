"""Put a run's prompts to its teacher, a chunk at a time. Each chunk's answers are logged, and so computed once."""

import base64
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.formats import asking
from trainer.data.formats.messages import Chat
from trainer.data.store import cache
from trainer.data.store.answers import token_type
from trainer.data.store.kinds import Prompts
from trainer.errors import UsageError
from trainer.model.generation.requests import SampledCompletion, SamplingParams
from trainer.model.top_k import TopK
from trainer.objectives.context import LocalModel, RunContext
from trainer.respondents.base import Reply, ReplyOptions, Respondent
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import parsing
from trainer.settings.commands.distill import DEFAULT_TOP_K, DistillSettings
from trainer.storage import files, paths

PROBE = "Which?"


class Answer(NamedTuple):
    reply: Reply
    tokens: np.ndarray | None = None  # Of `token_type`, in the student's vocabulary, if the teacher has that too.


@dataclass(frozen=True)
class Teacher:
    dataset: Dataset
    settings: DistillSettings
    context: RunContext

    @property
    def name(self) -> str:
        return str(self.settings.teacher or self.settings.model)

    @property
    def is_local(self) -> bool:
        return not self.settings.teacher_endpoint

    @property
    def is_the_student(self) -> bool:
        """As that was at the start."""
        return self.is_local and self.name == self.settings.model

    @property
    def local(self) -> LocalModel:
        return self.context.models.local(self.name, self.settings.quantize)

    @property
    def model(self) -> Respondent:
        return self.local if self.is_local else self.context.models.open(self.name, self.settings.teacher_endpoint)

    # Tokens

    @cached_property
    def why_only_text(self) -> str:
        """Why the teacher's tokens mean nothing to the student, or ""."""
        if not self.is_local:
            return "it is behind an endpoint"
        student = self.dataset.formatter
        if self.local.formatter.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            return "its vocabulary is not the student's"
        (probe,) = self.local.prompts([asking.with_settings(Chat([{"role": "user", "content": PROBE}]), self.settings)])
        theirs = isinstance(probe, list) and parsing.marker_after(probe, self.local.formatter.decode)
        if bool(theirs) != bool(parsing.marker_after(student.prompt_ids(PROBE), student.decode)):
            return "only one of their templates opens the reasoning in the prompt"
        return ""

    @cached_property
    def top_k(self) -> TopK | None:
        wanted = self.settings.teacher_top_k
        if self.why_only_text and (wanted or self.settings.on_policy):
            flag_name = "--on_policy" if self.settings.on_policy else "--teacher_top_k"
            raise UsageError(
                f"{flag_name} needs the teacher's probabilities, and {self.why_only_text}. Leave it out to learn the "
                "teacher's text, or choose a teacher of the student's family."
            )
        if self.why_only_text or wanted == 0:
            return None
        vocabulary = len(self.dataset.formatter.tokenizer)
        return TopK(min(wanted or DEFAULT_TOP_K, vocabulary), vocabulary)

    def as_tokens(self, ids: np.ndarray, likeliest: np.ndarray) -> np.ndarray:
        """`likeliest` has a row of `top_k` for each of the student's `ids`."""
        count = likeliest.shape[1] // 2
        tokens = np.zeros(len(ids), token_type(count))
        tokens["id"] = ids
        tokens["top_ids"] = self.with_students_stop(likeliest[:, :count].astype(np.int32))
        tokens["log_probs"] = likeliest[:, count:]
        return tokens

    def with_students_stop(self, ids: np.ndarray) -> np.ndarray:
        """If their templates end an answer differently, the two stop tokens change places."""
        theirs, ours = self._stop_ids
        return np.where(ids == theirs, ours, np.where(ids == ours, theirs, ids))

    @cached_property
    def _stop_ids(self) -> tuple[int, int]:
        return self.local.formatter.stop_ids()[0], self.dataset.formatter.stop_ids()[0]

    # Asking

    def chats(self, prompts: Prompts, positions: range | list[int]) -> list[Chat]:
        """Its own system prompt takes the place of the student's."""
        settings = self.settings
        chats = [self.dataset.chat(prompts, position) for position in positions]
        if settings.teacher_system_prompt:
            chats = [asking.with_system(chat, settings.teacher_system_prompt) for chat in chats]
        return [asking.with_settings(chat, settings) for chat in chats]

    def log_for(self, prompts: Prompts) -> ReplyLog:
        """A local teacher's answers follow from its weights, so any run may use them."""
        if not self.is_local:
            return self.context.models.log
        name = files.fingerprint([self.local.identity, prompts.checksum()])
        return ReplyLog(paths.cache(self.settings.cache_dir) / "answers" / f"{name}.replies")

    def answers(self, chats: list[Chat], log: ReplyLog) -> list[Answer]:
        limit = self.settings.max_completion_length
        if not self.is_local:
            return list(map(Answer, self.model.ask(chats, ReplyOptions(limit))))
        if self.why_only_text and any(chat.tools for chat in chats):
            raise UsageError(
                f"The rows offer tools, and the teacher's calls can't be passed on, since {self.why_only_text}. "
                "Start it with `tunecrate serve`, and give --teacher_endpoint."
            )
        prompts = self.local.prompts(chats)
        asked = [prompt for prompt in prompts if isinstance(prompt, list)]
        key = files.fingerprint([cache.code_version(), asked, limit, self.top_k])
        if not log.get(key):
            completions = self.local.sample(asked, SamplingParams(limit, top_k=self.top_k))
            log.add(key, {"answers": list(map(self._as_entry, asked, completions))})
        entries = iter((log.get(key) or {})["answers"])
        return [Answer(prompt) if isinstance(prompt, Reply) else self._from_entry(next(entries)) for prompt in prompts]

    def _as_entry(self, prompt: list[int], completion: SampledCompletion) -> dict[str, Any]:
        likeliest = base64.b64encode(np.array(completion.top_k, "<f4").tobytes()).decode()
        return {"reply": asdict(self.local.reply(prompt, completion)), "ids": completion.ids, "top_k": likeliest}

    def _from_entry(self, entry: dict[str, Any]) -> Answer:
        reply = Reply(**entry["reply"])
        if self.why_only_text or not reply.is_whole:
            return Answer(reply)
        ids = self.with_students_stop(np.array(entry["ids"]))
        student = self.dataset.formatter
        if ids.max() >= len(student.tokenizer):
            return Answer(Reply("failed", problem="the answer has a token that no tokenizer has"))
        if ids[-1] not in student.stop_ids():
            ids[-1] = student.stop_ids()[0]
        likeliest = np.frombuffer(base64.b64decode(entry["top_k"]), "<f4") if self.top_k else np.zeros(len(ids))
        return Answer(reply, self.as_tokens(ids, likeliest.reshape(len(ids), -1)))
