"""Models behind an OpenAI-compatible endpoint, and the judge."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from trainer.errors import UsageError
from trainer.settings.fields import Role, SettingsGroup, flag

OPENAI_KEY = "OPENAI_API_KEY"
JUDGE_PREFIX = "judge:"


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should be a base URL, such as https://api.openai.com/v1 or http://127.0.0.1:8000/v1")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise UsageError("An endpoint's URL can't have a password or a query. Give a key with --api_key_env VARIABLE.")
    return url.rstrip("/").removesuffix("/chat/completions")


Url = Annotated[str, AfterValidator(_base_url)]


def is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


class AccessSettings(SettingsGroup):
    """Endpoints"""

    api_key_env: str | None = flag(
        None,
        f"The environment variable with the endpoint's key (unset: {OPENAI_KEY} for OpenAI, else no key).",
        free=True,
    )
    concurrency: int = flag(8, "Most requests to an endpoint at once.", free=True, ge=1, le=1000)

    @property
    def endpoints(self) -> list[str]:
        return [url for name in self.having(Role.ENDPOINT) if (url := getattr(self, name))]

    def key_variable(self, url: str) -> str | None:
        """Beside another endpoint, `api_key_env` is that one's."""
        if not is_openai(url):
            return self.api_key_env
        return self.api_key_env if self.api_key_env and all(map(is_openai, self.endpoints)) else OPENAI_KEY


class EndpointSettings(AccessSettings):
    """A remote model"""

    endpoint: Url | None = flag(
        None, "Base URL of an OpenAI-compatible server. The model is then a name there.", roles=Role.ENDPOINT
    )


class JudgeSettings(AccessSettings):
    """The judge"""

    judge: str | None = flag(None, "The model that grades answers by the rubric of judge:RUBRIC.md.", roles=Role.PATH)
    judge_endpoint: Url | None = flag(None, "Base URL of the server that has the judge.", roles=Role.ENDPOINT)
