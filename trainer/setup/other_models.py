"""Open the models that a command asks besides its own: a teacher, a judge, or one behind an endpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from trainer.respondents.base import Respondent
from trainer.respondents.reply_log import ReplyLog
from trainer.runtime import console
from trainer.settings.fields import SettingsGroup
from trainer.settings.groups.endpoints import AccessSettings
from trainer.settings.request import Request
from trainer.storage import files, paths

if TYPE_CHECKING:
    from trainer.inference.local_model import LocalRespondent
    from trainer.respondents.endpoint import Endpoint

PASSED_ON = ("trust_remote_code", "cache_dir", "use_cpu", "tf32", "deterministic", "template_date")


class OpenModels:
    """Implements `objectives.context.OtherModels`. Each is opened once."""

    def __init__(self, settings: SettingsGroup, log: ReplyLog, may_send: bool = True) -> None:
        self.log = log
        self._settings = settings
        self._may_send = may_send
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._local: dict[tuple[str, str | None], LocalRespondent] = {}

    def open(self, name: str, endpoint: str | None) -> Respondent:
        return self.remote(name, endpoint) if endpoint else self.local(name)

    def remote(self, name: str, url: str) -> "Endpoint":
        from trainer.respondents.endpoint import Endpoint

        assert isinstance(self._settings, AccessSettings)
        if (name, url) not in self._endpoints:
            self._endpoints[name, url] = Endpoint(url, name, self.log, self._settings if self._may_send else None)
        return self._endpoints[name, url]

    def local(self, name: str, quantize: str | None = None) -> "LocalRespondent":
        if (name, quantize) not in self._local:
            self._local[name, quantize] = _open_local(name, quantize, self._settings)
        return self._local[name, quantize]

    def identities(self) -> dict[str, str]:
        return {name: model.weights for (name, _), model in self._local.items()}

    def usage(self) -> list[str]:
        lines = []
        for endpoint in self._endpoints.values():
            if stored := endpoint.usage.stored_replies:
                lines.append(f"{endpoint.model}: {endpoint.usage}; {stored:,} came from {self.log.path}, unpaid")
            elif endpoint.usage.replies:
                lines.append(f"{endpoint.model}: {endpoint.usage}")
        return lines

    def usage_by_model(self) -> dict[str, dict[str, int]]:
        return {endpoint.model: asdict(endpoint.usage) for endpoint in self._endpoints.values()}


@contextmanager
def for_one_command(settings: SettingsGroup, cache_dir: str | None) -> Iterator[OpenModels]:
    """Replies wait in the cache only until the command succeeds: another model may have that name next time."""
    job = settings.model_dump(mode="json", exclude={*AccessSettings.model_fields, "as_json"})
    log = ReplyLog(paths.cache(cache_dir) / "answers" / f"{files.fingerprint(job)}.replies")
    models = OpenModels(settings, log)
    yield models
    for line in models.usage():
        console.say(line)
    log.path.unlink(missing_ok=True)


def _open_local(name: str, quantize: str | None, settings: SettingsGroup) -> "LocalRespondent":
    from trainer.data.tokenization.prompts import PromptEncoder
    from trainer.export import merging
    from trainer.inference.local_model import LocalRespondent
    from trainer.model import structure
    from trainer.setup.inference import models

    given = dict(settings)
    values = {key: given[key] for key in PASSED_ON if key in given}
    if not given["fp16"]:  # Each family decides for itself whether it can take fp16.
        values["bf16"] = given["bf16"]
    if quantize:
        values["quantize"] = quantize
    request = Request("eval", models.InferenceSettings(model=name, **values), typed=frozenset(values))
    stored = models.find(request)
    request, model = models.load(request, stored, stored.base(request.settings) if stored.is_adapter else None)
    request, machine = models.prepare_machine(request.changed(max_length=None), model)
    formatter = models.prompt_format(request, model, takes_text_as_is=True).formatter
    encoder = PromptEncoder(formatter, request.settings, structure.position_limit(model.config))
    weights = files.fingerprint(list(map(merging.identity, model.sources)))
    return LocalRespondent(model, machine, request.settings, formatter, encoder, weights)
