import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import dlock

REPOSITORY = Path(__file__).parents[3]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"), "debug/dlock")
PATIENCE = 20
# Longer than PATIENCE, so that a claim which is left to expire fails its test.
LONG_LEASE = 30


def command(*arguments):
    return subprocess.check_output([BINARY, *arguments], text=True, timeout=PATIENCE)


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def wait_for_waiters(url, name, count):
    def waiters():
        status = json.loads(command("status", "--backend", url, name, "-o", "json"))
        return status["locks"][0]["waiters"]

    eventually(lambda: waiters() == count)


def revoke(url, name, holder):
    command("revoke", "--backend", url, name, "--holder", holder, "--reason", "a test")


def is_free(client, name, **options):
    try:
        client.lock(name, timeout=0, **options).acquire().release()
    except dlock.NotAcquired:
        return False
    return True


def finish(process, status=0):
    """What a program printed, once it has ended with nothing on stderr."""
    output, errors = process.communicate(timeout=3 * PATIENCE)
    assert (process.returncode, errors) == (status, ""), errors
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Redis:
    def __init__(self, directory, options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        script = REPOSITORY / "scripts/servers/redis"
        self.process = subprocess.Popen([script, directory, str(self.port), *options])

    def prepare(self):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        eventually(listens)
        command("init", "--backend", self.url)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
