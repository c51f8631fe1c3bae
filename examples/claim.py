"""claim.py LOCK: works in short steps while it holds the lock. Needs only the standard library."""

import http.client
import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from typing import Any


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # monotonic, and counts suspend


class Claim:
    def __init__(self, lock: str) -> None:
        server, namespace = os.environ["DLOCK_SERVER"], os.environ["DLOCK_NAMESPACE"]
        self.url = (
            f"{server}/v1/namespaces/{namespace}/locks/{lock}/claims/{uuid.uuid4()}"
        )
        self.token = 0
        self.deadline = 0.0

    def acquire(self) -> None:
        while now() >= self.deadline:
            sent = now()
            answer = self.call("PUT", wait=10)
            if answer.get("state") == "Held":
                self.extend(sent, answer)

    def renew(self) -> None:
        while (sent := now()) < self.deadline:
            answer = self.call("PUT", body={"fencingToken": self.token})
            if answer and now() < self.deadline:
                return self.extend(sent, answer)
        raise TimeoutError("the lock was lost: it was not renewed in time")

    def release(self) -> None:
        self.call("DELETE")

    def extend(self, sent: float, held: dict[str, Any]) -> None:
        self.token = held["fencingToken"]
        self.deadline = sent + held["validForMs"] / 1000 * 0.98

    def call(self, method: str, wait: int = 0, body: object = None) -> dict[str, Any]:
        """Returns nothing if it is worth repeating, and raises on a refusal such as 410."""
        token = Path(os.environ["DLOCK_TOKEN_FILE"]).read_text().strip()
        tls = ssl.create_default_context(cafile=os.environ["DLOCK_CA_FILE"])
        request = urllib.request.Request(
            self.url + (f"?wait={wait}s" if wait else ""),
            method=method,
            data=json.dumps(body).encode() if body else None,
            headers={"Authorization": f"Bearer {token}"},
        )
        try:
            with urllib.request.urlopen(
                request, timeout=wait + 3, context=tls
            ) as answer:
                return dict(json.loads(answer.read() or "{}"))
        except urllib.error.HTTPError as problem:
            if problem.code != 503:
                raise RuntimeError(problem.read().decode()) from None
        except (OSError, http.client.HTTPException) as error:
            print(error, file=sys.stderr)
        time.sleep(0.2)
        return {}


claim = Claim(sys.argv[1])
try:
    claim.acquire()
    for _ in range(3):
        claim.renew()
        print(f"working with token {claim.token}")  # must end before claim.deadline
finally:
    claim.release()
