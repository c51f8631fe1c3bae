"""The Python client's driver; ../../README.md gives the protocol."""

import socket
import sys
import time
from contextlib import suppress

import dlock

KINDS = {
    dlock.NotAcquired: "not-acquired",
    dlock.LockLost: "lost",
    dlock.LockRevoked: "revoked",
    dlock.Unreachable: "unreachable",
    dlock.Invalid: "invalid",
    dlock.Full: "full",
    dlock.Refused: "refused",
    dlock.NotOwner: "not-owner",
    dlock.Corrupt: "corrupt",
}


class Driver:
    def connect(self, url=None):
        self.client = dlock.from_env() if url is None else dlock.connect(url)
        return "ok"

    def acquire(self, name, *options):
        self.guard = self.locks(name, options).acquire()
        return f"held\t{self.guard.token}"

    def slot(self):
        return f"numbers\t{self.guard.slot}"

    def tokens(self):
        return "numbers\t" + " ".join(map(str, self.guard.tokens))

    def check(self):
        return "yes" if self.guard.held else "no"

    def await_loss(self):
        raise self.guard.wait_lost()

    def release(self):
        guard, self.guard = self.guard, None
        guard.release()
        return "ok"

    def join(self, name, count, lease):
        self.shards = self.client.shards(name, int(count), lease=int(lease) / 1000)
        return "ok"

    def next_shard(self):
        guard = next(self.shards)
        return f"numbers\t{guard.shard} {guard.token}"

    def leave(self):
        self.shards.close()
        return "ok"

    def count(self, port, name, *options):
        lock = self.locks(name, options)
        while True:
            with (
                suppress(dlock.LockLost, dlock.Unreachable, dlock.NotAcquired),
                lock as guard,
                socket.create_connection(("127.0.0.1", int(port))) as connection,
                connection.makefile("rw") as counter,
            ):
                print("read", guard.token, file=counter, flush=True)
                value = int(counter.readline())
                time.sleep(0.02)
                print("write", guard.token, value + 1, file=counter, flush=True)
                counter.readline()

    def locks(self, name, options):
        def seconds(millis):
            return int(millis) / 1000

        parsers = dict.fromkeys(["timeout", "lease", "preempt_after"], seconds)
        parsers.update(permits=int, priority=int)
        named, timeout = [{"name": name}], None
        for option in options:
            key, _, text = option.partition("=")
            key = key.replace("-", "_")
            value = key == "shared" or parsers.get(key, str)(text)
            if key == "and":
                named.append({"name": value})
            elif key == "timeout":
                timeout = value
            else:
                named[-1][key] = value
        if len(named) == 1:
            return self.client.lock(**named[0], timeout=timeout)
        locks = [self.client.lock(**arguments) for arguments in named]
        return self.client.lock_all(*locks, timeout=timeout)


def main():
    driver = Driver()
    for line in sys.stdin:
        command, *fields = line.removesuffix("\n").split("\t")
        try:
            answer = getattr(driver, command.replace("-", "_"))(*fields)
        except dlock.Error as error:
            answer = f"error\t{KINDS[type(error)]}\t{' '.join(str(error).split())}"
        print(answer, flush=True)


if __name__ == "__main__":
    main()
