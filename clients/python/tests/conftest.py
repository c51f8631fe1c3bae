import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import uuid

import pytest
from support import Redis

import dlock


@pytest.fixture
def url():
    return os.environ["REDIS_URL"]


@pytest.fixture
def client(url):
    with dlock.connect(url) as client:
        yield client


@pytest.fixture
def name():
    return f"python-{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["kubernetes", "postgres", "mysql", "redis", "zookeeper"])
def any_url(request):
    if request.param == "kubernetes":
        return "kubernetes"
    return os.environ[f"{request.param.upper()}_URL"]


@pytest.fixture
def private_redis(tmp_path):
    """Starts a Redis that the test may freeze or give other options."""
    servers = []

    def start(*options):
        servers.append(Redis(tmp_path, options))
        servers[-1].prepare()
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def program(url, name):
    """Starts Python code in which `client` and `name` are set."""
    processes = []

    def start(code, url=url):
        prelude = f"import dlock\nclient, name = dlock.connect({url!r}), {name!r}\n"
        source = prelude + textwrap.dedent(code)
        process = subprocess.Popen(
            [sys.executable, "-u", "-W", "ignore:This process", "-c", source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell ignores SIGINT in a command that it runs in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
