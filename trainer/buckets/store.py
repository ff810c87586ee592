"""Requests to an object store, through obstore, with errors that name the cause."""

import configparser
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import obstore
from obstore import exceptions

from trainer.buckets.address import Address
from trainer.errors import CommandError, UsageError

PART_BYTES, PARTS_AT_ONCE, MOST_PARTS = 8 << 20, 4, 9_000
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; and AWS_REGION or AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
ENDPOINTS = {"s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"), "az": ("AZURE_STORAGE_ENDPOINT",)}
OF_A_PROFILE = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region", "endpoint_url")
REFUSAL = re.compile(
    r"NoSuchBucket|ContainerNotFound|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|InvalidBucketName"
    r"|redirect without LOCATION|Account must be specified|Missing \w+Key\w*|40[13] (Unauthorized|Forbidden)"
)
# Left out of a message: a query, which may hold a signature, the answer's body, and the client's own settings.
DETAILS = re.compile(r"\?\S+|<\?xml.*|^Generic \w+ error: | in [\d.]+\w?s\b|, after \d+ retries.*?retry_timeout: \w+")


class StoreError(CommandError):
    """The store failed, and may work later."""


class ConflictError(StoreError):
    """A conditional write found another version of the object."""


class Entry(NamedTuple):
    size: int
    e_tag: str
    version: str | None = None


class Store:
    """The objects under one address. Keys are relative to it."""

    def __init__(self, address: Address, timeout: float = 120, retries: int = 5) -> None:
        self.address = address
        settings = _aws_profile() if address.scheme == "s3" else {}
        endpoints = [settings.get("aws_endpoint_url"), *map(os.getenv, ENDPOINTS.get(address.scheme, ()))]
        client: Any = {"timeout": timedelta(seconds=timeout)}
        client |= {"allow_http": True} if any(str(url).startswith("http://") for url in endpoints) else {}
        kind = {"s3": obstore.store.S3Store, "gs": obstore.store.GCSStore, "az": obstore.store.AzureStore}
        with self._explained():
            self._inner: Any = kind[address.scheme](
                address.bucket,
                prefix=address.key or None,
                config=settings,
                client_options=client,
                retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=timeout)},
            )

    def list(self, folder: str = "") -> dict[str, Entry]:
        with self._explained():
            found = {meta["path"]: _entry(meta) for page in self._inner.list(folder or None) for meta in page}
        # Web consoles make an empty object for a folder.
        return {key: entry for key, entry in found.items() if entry.size or Path(key).suffix}

    def head(self, key: str) -> Entry | None:
        with self._explained(), suppress(FileNotFoundError):
            return _entry(self._inner.head(key))
        return None

    def read(self, key: str) -> tuple[bytes, Entry | None]:
        with self._explained(), suppress(FileNotFoundError):
            answer = self._inner.get(key)
            entry = _entry(answer.meta)
            return bytes(answer.bytes()), entry
        return b"", None

    def write_if(self, key: str, content: bytes, present: Entry | None) -> Entry:
        """Write only if the object is still `present`, or still absent."""
        version = present and {"e_tag": present.e_tag} | ({"version": present.version} if present.version else {})
        with self._explained():
            written = self._inner.put(key, content, mode=version or "create", use_multipart=False)
        return Entry(len(content), written["e_tag"], written["version"])

    def upload(self, key: str, size: int, read: Callable[[int], Iterable[bytes]]) -> Entry:
        """`read` yields the content in parts of the size that it is given. A few are in memory at a time."""
        part = max(PART_BYTES, -(-size // MOST_PARTS))
        with self._explained():
            written = self._inner.put(key, read(part), chunk_size=part, max_concurrency=PARTS_AT_ONCE)
        return Entry(size, written["e_tag"], written["version"])

    def download(self, key: str, entry: Entry, target: Path) -> None:
        def fetch(start: int) -> None:
            options = {"range": (start, min(entry.size, start + PART_BYTES)), "if_match": entry.e_tag}
            with self._explained():
                content = self._inner.get(key, options=options).bytes()
            with target.open("r+b") as file:
                file.seek(start)
                file.write(content)

        target.write_bytes(b"")
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            list(pool.map(fetch, range(0, entry.size, PART_BYTES)))

    def copy(self, source: str, key: str) -> Entry | None:
        with self._explained():
            self._inner.copy(source, key)
        return self.head(key)

    def delete(self, key: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self._inner.delete(key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise ConflictError(f"An object in {self.address} changed meanwhile. Run the same command again.") from None
        except (exceptions.BaseError, FileNotFoundError) as error:
            text = str(error).partition("Debug source")[0]
            if refusal := REFUSAL.search(text):
                raise UsageError(
                    f"{self.address} can't be used ({refusal[0]}). Check that the bucket exists, and set "
                    f"{CREDENTIALS[self.address.scheme]}."
                ) from None
            cause = DETAILS.sub("", " ".join(text.split()))
            raise StoreError(f"The store of {self.address} failed: {cause[:300].rstrip(' .:')}.") from None


def _entry(meta: Any) -> Entry:
    return Entry(meta["size"], meta["e_tag"], meta["version"])


def _aws_profile() -> dict[str, str]:
    """obstore reads the environment and a machine's role, but not the files of `aws configure`."""
    name, found = os.environ.get("AWS_PROFILE", "default"), configparser.ConfigParser(interpolation=None, strict=False)
    paths = (
        os.getenv("AWS_CONFIG_FILE", "~/.aws/config"),
        os.getenv("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    try:
        found.read(map(os.path.expanduser, paths), encoding="utf-8-sig")
    except (configparser.Error, ValueError):
        raise UsageError(f"{' or '.join(paths)} is damaged. Write it again with `aws configure`.") from None
    profile = {key: value for own in (f"profile {name}", name) if own in found for key, value in found[own].items()}
    has_keys = "AWS_ACCESS_KEY_ID" in os.environ
    if "AWS_PROFILE" in os.environ and not has_keys and "aws_access_key_id" not in profile:
        raise UsageError(
            f"The AWS profile {name} has no keys in {paths[1]}. For SSO or a role, first run: "
            'eval "$(aws configure export-credentials --format env)"'
        )
    settings = {
        f"aws_{key.removeprefix('aws_')}": profile[key] for key in OF_A_PROFILE[3 * has_keys :] if key in profile
    }
    return {key: value for key, value in settings.items() if key.upper() not in os.environ}
