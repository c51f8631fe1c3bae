import math
import subprocess
from datetime import timedelta

import pytest
import redis
from support import free_port, is_free

import dlock


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"timeout": -1}, dlock.Invalid, "timeout must be"),
        ({"timeout": math.nan}, dlock.Invalid, "timeout must be"),
        ({"timeout": "5s"}, TypeError, "timeout must be seconds or a timedelta"),
        ({"lease": timedelta(seconds=-1)}, dlock.Invalid, "lease must be"),
        ({"lease": 0}, dlock.Invalid, "lease"),
        ({"lease": 1.8e19}, dlock.Invalid, "lease"),
        ({"permits": -1}, dlock.Invalid, "permits"),
        ({"permits": 0}, dlock.Invalid, "permits"),
        ({"priority": 2**31}, dlock.Invalid, "priority"),
        ({"preempt_after": -1}, dlock.Invalid, "preempt_after must be"),
        ({"preempt_after": 0}, dlock.Invalid, "preempting"),
        ({"preempt_after": "5s"}, TypeError, "preempt_after must be seconds"),
        ({"tag": 42}, TypeError, "str"),
    ],
)
def test_a_bad_option_is_named(client, name, options, kind, message):
    with pytest.raises(kind, match=message):
        client.lock(name, **options).acquire()


@pytest.mark.parametrize("timeout", [math.inf, 1.8e19, timedelta.max])
def test_a_huge_timeout_works(client, name, timeout):
    with client.lock(name, timeout=timeout) as guard:
        assert guard.held


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compatibility": "redlock"}, "redlock"),
        ({"ca_file": "/missing.pem"}, "ca_file.*missing.pem"),
        ({"key_file": "key.pem"}, "cert_file"),
        ({"context": "staging"}, "kubernetes"),
        ({"max_lease": 0}, "longest lease"),
    ],
)
def test_a_bad_setting_is_raised_by_connect(url, options, message):
    with pytest.raises(dlock.Invalid, match=message):
        dlock.connect(url, **options)


def test_a_namespace_and_a_holder_reach_the_backend(client, url, name):
    with dlock.connect(url, namespace="team", holder="worker-7") as other:
        guard = other.lock(name).acquire()
        assert guard.key == f"team/{name}"
        with pytest.raises(dlock.NotAcquired, match="worker-7"):
            client.lock(guard.key, timeout=0).acquire()


def test_compatibility_excludes_redis_pys_lock(url, name):
    theirs = redis.Redis.from_url(url).lock(name, timeout=15, blocking=False)
    with dlock.connect(url, compatibility="setnx") as client:
        with client.lock(name):
            assert not theirs.acquire()
        with theirs:
            assert not is_free(client, name)


def test_a_password_needs_no_escaping(private_redis, name):
    server, password = private_redis(), "p@ss/wörd %1"
    redis.Redis.from_url(server.url).config_set("requirepass", password)
    assert is_free(dlock.connect(server.url, password=password), name)
    with pytest.raises(dlock.Refused):
        is_free(dlock.connect(server.url, password="wrong"), name)


def test_tls_checks_the_server_and_shows_a_certificate(private_redis, tmp_path, name):
    def issue(name, *options):
        cert, key = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        request = [
            "req",
            "-x509",
            "-noenc",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        files = ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
        subprocess.run(["openssl", *request, *files, *options], check=True)
        return cert, key

    ca, ca_key = issue("ca")
    cert, key = issue(
        "server",
        *["-CA", ca, "-CAkey", ca_key],
        *["-addext", "subjectAltName=IP:127.0.0.1"],
        *["-addext", "basicConstraints=CA:FALSE"],
    )
    port = free_port()
    private_redis(
        *["--tls-port", str(port), "--tls-ca-cert-file", ca],
        *["--tls-cert-file", cert, "--tls-key-file", key],
    )
    url, identity = f"rediss://127.0.0.1:{port}", {"cert_file": cert, "key_file": key}
    assert is_free(dlock.connect(url, ca_file=ca, **identity), name)
    with pytest.raises(dlock.Refused):
        is_free(dlock.connect(url, ca_file=issue("stranger")[0], **identity), name)


def test_the_operators_token_file_is_read_at_once(tmp_path):
    with pytest.raises(dlock.Error, match="no-token"):
        dlock.connect_operator("https://127.0.0.1:1", token_file=tmp_path / "no-token")
