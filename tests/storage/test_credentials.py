"""Credentials, permissions and error codes, with the providers' own libraries against stand-ins on loopback."""

import hashlib
import json
import os
import re
import socket
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

from benchmarks import gcs, servers
from tests.support.helpers import ROOT
from trainer.errors import UsageError
from trainer.storage.buckets import address, credentials
from trainer.storage.buckets.lease import Lease
from trainer.storage.buckets.store import PART_BYTES, Store

EMPTY = 200, {}, b"<ListBucketResult></ListBucketResult>"


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch, tmp_path):
    """Left alone, each chain reads the home folder, and then asks for the machine's identity."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_"))]:
        monkeypatch.delenv(name)
    variables = {"HOME": tmp_path, "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    variables |= {"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential", "GOOGLE_CLOUD_PROJECT": "dummy"}
    set_all(monkeypatch, variables)
    monkeypatch.setattr(credentials, "ASK_AGAIN_SECONDS", 0)
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def serve():
    with ExitStack() as running:
        yield lambda respond: f"http://127.0.0.1:{running.enter_context(gcs.serving(respond))}"


@pytest.fixture
def signatures():
    return []


@pytest.fixture
def endpoint(serve, signatures):
    """An empty bucket that notes each request's credentials."""

    def respond(method, target, headers, body):
        signatures.append(headers.get("Authorization"))
        return (200, {}, b"<EnumerationResults><Blobs/></EnumerationResults>") if "restype" in target else EMPTY

    return serve(respond)


def store(scheme):
    return Store(address.parse(f"{scheme}://runs/run"), retries=0)


def list_twice(scheme, between=lambda: None):
    opened = store(scheme)
    opened.list()
    between()
    time.sleep(0.15)  # obstore doesn't ask twice within 0.1 s.
    opened.list()


def aws_file(tmp_path, name, text):
    (tmp_path / ".aws").mkdir(exist_ok=True)
    (tmp_path / ".aws" / name).write_text(text)


def keys_of(signatures):
    return [re.search(r"Credential=(\w+)/", signature)[1] for signature in signatures]


def in_a_minute():
    """So soon that the libraries renew at once."""
    return (datetime.now(UTC) + timedelta(minutes=1)).strftime("%Y-%m-%dT%H:%M:%SZ")


def test_a_rewritten_credentials_file_is_read_again(endpoint, signatures, tmp_path, monkeypatch):
    def log_in(key):
        aws_file(
            tmp_path, "credentials", f"[work]\naws_access_key_id={key}\naws_secret_access_key=s\naws_session_token=t"
        )

    log_in("first")
    aws_file(tmp_path, "config", f"[profile work]\nendpoint_url={endpoint}")
    monkeypatch.setenv("AWS_PROFILE", "work")
    list_twice("s3", lambda: log_in("second"))
    assert keys_of(signatures) == ["first", "second"]


@pytest.mark.parametrize("kind", ["AssumeRole", "AssumeRoleWithWebIdentity"])
def test_an_assumed_role_is_renewed(serve, endpoint, signatures, tmp_path, monkeypatch, kind):
    issued = []

    def sts(method, target, headers, body):
        assert parse_qs(body.decode())["Action"] == [kind]
        issued.append(f"key{len(issued)}")
        keys = (
            f"<AccessKeyId>{issued[-1]}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
        )
        result = (
            f"<{kind}Result><Credentials>{keys}<Expiration>{in_a_minute()}</Expiration></Credentials></{kind}Result>"
        )
        return 200, {}, f"<{kind}Response>{result}</{kind}Response>".encode()

    (tmp_path / "token").write_text("dummy")
    source = "source_profile=keys" if kind == "AssumeRole" else f"web_identity_token_file={tmp_path / 'token'}"
    aws_file(
        tmp_path, "config", f"[default]\nregion=us-east-1\nrole_arn=arn:aws:iam::000000000000:role/dummy\n{source}"
    )
    aws_file(tmp_path, "credentials", "[keys]\naws_access_key_id=k\naws_secret_access_key=s")
    set_all(monkeypatch, {"AWS_ENDPOINT_URL": serve(sts), "AWS_ENDPOINT_URL_S3": endpoint})
    list_twice("s3")
    assert len(set(keys_of(signatures)) & set(issued)) == 2


def test_a_credential_process(endpoint, signatures, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "given", "SecretAccessKey": "s"}))
    aws_file(tmp_path, "config", f"[default]\ncredential_process=cat {tmp_path / 'keys'}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    store("s3").list()
    assert keys_of(signatures) == ["given"]


def test_an_sso_login(serve, endpoint, signatures, tmp_path, monkeypatch):
    def portal(method, target, headers, body):
        assert headers["x-amz-sso_bearer_token"] == "dummy"
        keys = {"accessKeyId": "sso", "secretAccessKey": "s", "sessionToken": "t"}
        return 200, {}, json.dumps({"roleCredentials": keys | {"expiration": int(time.time() + 3600) * 1000}}).encode()

    profile = {"start_url": "http://127.0.0.1/start", "region": "us-east-1", "account_id": "0", "role_name": "dummy"}
    aws_file(tmp_path, "config", "[default]\n" + "".join(f"sso_{name}={value}\n" for name, value in profile.items()))
    set_all(monkeypatch, {"AWS_ENDPOINT_URL": serve(portal), "AWS_ENDPOINT_URL_S3": endpoint})
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    with pytest.raises(UsageError, match=r"SSO.*Log in again"):
        store("s3").list()
    login = tmp_path / f"{hashlib.sha1(profile['start_url'].encode()).hexdigest()}.json"
    login.write_text(json.dumps({"accessToken": "dummy", "expiresAt": in_a_minute()}))
    store("s3").list()
    assert keys_of(signatures) == ["sso"]


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({}, "third"),
        ({"AWS_DEFAULT_REGION": "second"}, "second"),
        ({"AWS_DEFAULT_REGION": "x", "AWS_REGION": "first"}, "first"),
    ],
)
def test_the_order_of_regions(endpoint, signatures, tmp_path, monkeypatch, variables, region):
    aws_file(tmp_path, "config", "[default]\nregion=third\naws_access_key_id=k\naws_secret_access_key=s")
    set_all(monkeypatch, variables | {"AWS_ENDPOINT_URL": endpoint})
    store("s3").list()
    assert f"/{region}/s3/" in signatures[0]


def test_keys_need_no_profile_that_only_the_host_has(endpoint, signatures, monkeypatch):
    set_all(monkeypatch, servers.s3_environment(0) | {"AWS_ENDPOINT_URL": endpoint, "AWS_PROFILE": "of-the-host"})
    store("s3").list()
    assert f"Credential={servers.USER}/" in signatures[0]


def test_compose_passes_on_the_documented_variables():
    names = re.findall(r"`((?:AWS|GOOGLE|AZURE|TUNECRATE)_\w+)", (ROOT / "docs/anywhere.md").read_text())
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert len(names) > 10
    assert [set(names) - service["environment"].keys() for service in services.values()] == [set()] * 3


def test_the_lease_can_be_renewed_between_the_parts_of_an_upload(monkeypatch):
    with gcs.running(write_interval=0) as bucket:
        set_all(monkeypatch, gcs.environment(bucket.port) | {"TUNECRATE_LEASE_SECONDS": 0.1})
        lease = Lease(address.parse("gs://runs/run"))
        lease.acquire(dead_writer=None)

        def parts(length):
            for letter in b"ab":
                lease.renew()
                yield bytes([letter]) * length

        entry = store("gs").upload("large", 2 * PART_BYTES, parts)
        assert bucket.objects["run/large"].content == b"a" * PART_BYTES + b"b" * PART_BYTES
        assert entry.size == 2 * PART_BYTES


def test_a_public_bucket_needs_no_credentials(endpoint, signatures, monkeypatch):
    set_all(monkeypatch, {"AWS_ENDPOINT_URL": endpoint, "AWS_SKIP_SIGNATURE": "true"})
    store("s3").list()
    assert signatures == [None]


def test_googles_federation_is_renewed(serve, endpoint, signatures, tmp_path, monkeypatch):
    def sts(method, target, headers, body):
        return 200, {}, json.dumps({"access_token": f"token{len(signatures)}", "expires_in": 60}).encode()

    (tmp_path / "token").write_text("dummy")
    account = {"type": "external_account", "audience": "dummy", "token_url": serve(sts)}
    account |= {"subject_token_type": "urn:ietf:params:oauth:token-type:jwt"}
    (tmp_path / "account.json").write_text(json.dumps(account | {"credential_source": {"file": f"{tmp_path}/token"}}))
    set_all(monkeypatch, {"GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "account.json", "GOOGLE_BASE_URL": endpoint})
    list_twice("gs")
    assert signatures == ["Bearer token0", "Bearer token1"]


def test_azures_managed_identity(serve, endpoint, signatures, monkeypatch):
    def identity(method, target, headers, body):
        assert "storage.azure.com" in target
        return 200, {}, json.dumps({"access_token": "managed", "expires_on": int(time.time() + 3600)}).encode()

    set_all(monkeypatch, {"IDENTITY_ENDPOINT": serve(identity), "IDENTITY_HEADER": "dummy"})
    set_all(monkeypatch, {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ENDPOINT": endpoint})
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    store("az").list()
    assert signatures == ["Bearer managed"]


@pytest.mark.parametrize(
    ("scheme", "variables", "cause"),
    [
        ("s3", {}, "Unable to locate credentials"),
        ("s3", {"AWS_PROFILE": "typo"}, "typo"),
        ("gs", {"GOOGLE_APPLICATION_CREDENTIALS": "/no/file"}, "/no/file"),
        ("az", {"AZURE_STORAGE_ACCOUNT_NAME": "dummy"}, "DefaultAzureCredential"),
    ],
)
def test_missing_credentials_are_named(endpoint, signatures, monkeypatch, scheme, variables, cause):
    set_all(monkeypatch, dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"), endpoint))
    set_all(monkeypatch, variables)
    with pytest.raises(UsageError, match=f"no credentials for {scheme}://runs/run.*{cause}"):
        store(scheme).list()
    assert not signatures


@pytest.mark.parametrize("flag", ["output_dir", "data"])
@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        (gcs.error(400, "ExpiredToken"), 2, ["(ExpiredToken)", "token has expired"]),
        (gcs.error(403, "RequestTimeTooSkewed"), 1, ["(RequestTimeTooSkewed)", "clock is wrong"]),
        (gcs.error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"), 2, ["AWS_REGION to eu-west-1"]),
        (gcs.error(301, "PermanentRedirect"), 2, ["another region"]),
        (gcs.error(403, "AccessDenied"), 2, ["(AccessDenied)"]),
        (gcs.error(400, "KMS.DisabledException"), 1, ["(KMS.DisabledException)"]),
    ],
)
def test_a_message_keeps_the_stores_code(train, serve, monkeypatch, flag, answer, code, words):
    set_all(monkeypatch, servers.s3_environment(0) | {"AWS_ENDPOINT_URL": serve(lambda *_: answer)})
    message = train(exits=code, **{flag: "s3://runs/one/model/rows.jsonl"}).err
    assert all(word in message for word in words), message


@pytest.mark.slow
def test_a_run_needs_no_right_outside_its_prefix(train, tunecrate, serve, chats, monkeypatch):
    """As under a policy for `team/model/run/*` whose right to list has a condition: a missing key is then a 403."""
    bucket, prefix = gcs.Bucket(write_interval=0), "team/model/run/"

    def s3(method, target, headers, body):
        url = urlsplit(target)
        key = unquote(url.path).removeprefix("/runs").lstrip("/")
        is_missing = key and method in ("GET", "HEAD") and key not in bucket.objects
        if is_missing or not (key or parse_qs(url.query).get("prefix", [""])[0]).startswith(prefix):
            return gcs.error(403, "AccessDenied")
        headers.replace_header("Authorization", gcs.TOKEN)
        if method == "PUT" and (tag := headers["If-Match"] or headers["If-None-Match"]):
            present = bucket.objects.get(key)
            headers["x-goog-if-generation-match"] = str(present.generation if present and present.tag == tag else 0)
        return bucket.respond(method, target, headers, body)

    set_all(monkeypatch, servers.s3_environment(0) | {"AWS_ENDPOINT_URL": serve(s3), "TUNECRATE_LEASE_SECONDS": 0.3})
    bucket.put(f"{prefix}data/rows.jsonl", chats.read_bytes())
    run = train("lora", data=f"s3://runs/{prefix}data", output_dir=f"s3://runs/{prefix}", stop_at_step=2, exits=75)
    assert "Resuming from step 2" in run.again().err
    assert tunecrate("eval", f"s3://runs/{prefix}", data=chats, json=True).json["loss"] > 0
