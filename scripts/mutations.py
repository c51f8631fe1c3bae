#!/usr/bin/env python3
"""Shows that the history checker can fail: takes one safeguard at a time out of a copy of the
source, and expects the checker to name the promise that rests on it.

  mutations.py [NAME...]   builds and runs each mutation, or those named
  mutations.py --check     only checks that each still applies
"""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A target directory of its own, so that no mutated build is ever taken for the real one.
WORK = ROOT / "target" / "mutations"
COPY = WORK / "source"


@dataclass(frozen=True)
class Mutation:
    name: str
    file: str
    old: str
    new: str
    # The test binary that must catch it, and its filter.
    test: tuple[str, str] = ("simulation", "no_seed_of_programs")
    seeds: str = "0..1000"
    # The promise that must break, as tests/history names it.
    promise: str = "Exclusion"

    def applied(self) -> dict[str, bytes]:
        source = (ROOT / self.file).read_text()
        if source.count(self.old) != 1:
            sys.exit(
                f"{self.name} no longer applies: {self.file} must have `{self.old}` once"
            )
        return {self.file: source.replace(self.old, self.new).encode()}


MUTATIONS = [
    Mutation(
        "owner-check-on-release",
        "src/engine/key/calls.rs",
        "Op::Leave { ticket, keep_for, .. } => match self.find(ticket)? {",
        "Op::Leave { ticket, keep_for, .. } => match self.queue.find(&ticket.id) {",
    ),
    Mutation(
        "pause-after-failover",
        "src/store/pause.rs",
        "first_seen + length - now",
        "first_seen - now",
    ),
    Mutation(
        "deadline-from-send-time",
        "src/engine/renewal.rs",
        "(Deadline::new(sent, &grant), grant.lease, None)",
        "(Deadline::new(now, &grant), grant.lease, None)",
    ),
    Mutation(
        "renewal-needs-a-grant",
        "src/engine/key/calls.rs",
        "(Next::Answer(Err(error)), op) => op.fail(error),",
        """(Next::Answer(Err(Error::Lost(_))), Op::Renew { token, reply, .. }) => {
                let lease = crate::lock::MIN_LEASE;
                drop(reply.send(Ok(crate::lock::Grant { token, slot: None, valid_for: lease, lease })));
            }
            (Next::Answer(Err(error)), op) => op.fail(error),""",
    ),
    Mutation(
        "retry-after-a-miss",
        "src/engine/key/outcomes.rs",
        "(Ok(Outcome::Missed), op) => op.into_iter().for_each(|op| self.call(op)),",
        "(Ok(Outcome::Missed), op) => op.into_iter().for_each(|op| op.fail(claim_is_gone())),",
        promise="Stability",
    ),
    Mutation(
        "order-by-priority",
        "src/engine/key/queue.rs",
        "priority: Reverse(self.request().priority)",
        "priority: Reverse(0)",
        promise="Fairness",
    ),
    Mutation(
        "keep-order-of-arrival",
        "src/engine/key/order.rs",
        "(Some(entry.rank().arrival), how",
        "(None, how",
        promise="Fairness",
    ),
    Mutation(
        "time-to-renew-after-a-move",
        "src/engine/key/queue.rs",
        """stored,
            first_seen: now,""",
        """first_seen: match stored.owners_version {
                Some(_) => now - stored.claim.request.lease * 9 / 10,
                None => now,
            },
            stored,""",
        promise="Fairness",
    ),
    Mutation(
        "slot-that-is-free",
        "src/engine/key/slots.rs",
        "Some(lock::free_slot(ahead))",
        "Some(ahead.count() as lock::Slot)",
    ),
    Mutation(
        "one-order-for-several-locks",
        "src/client/several.rs",
        "located.sort();",
        "",
        promise="Progress",
    ),
    Mutation(
        "skip-needs-a-success",
        "src/agent/once.rs",
        ".filter(|holder| holder.kept_until.is_some())",
        "",
        promise="RunOnce",
    ),
    Mutation(
        "wait-for-rival",
        "src/operator/reconciler/conflicts.rs",
        "work.memory.may_outlast(record)",
        "false",
        ("simulation", "no_seed_of_the_operator"),
        # About one seed in a thousand needs this wait.
        "0..8000",
    ),
    Mutation(
        "wait-for-slot",
        "src/operator/plan/elected.rs",
        "orphans.leave_room_for(&elected.id, slot)",
        "orphans.leave_room_for(&elected.id, slot) || true",
        ("simulation", "no_seed_of_the_operator"),
        "0..8000",
    ),
    Mutation(
        "kill-timer",
        "src/agent/tree/watchdog.rs",
        "timer.set(expiry, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;",
        "",
        ("faults", "postgres"),
    ),
]


def write(path: Path, content: bytes) -> None:
    """Leaves a file that is the same alone, so that Cargo does not build it again."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def copy_with(mutation: Mutation) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    files = {
        name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()
    }
    files |= mutation.applied()
    for name, content in files.items():
        write(COPY / name, content)
        (COPY / name).chmod((ROOT / name).stat().st_mode)


def build(test: str) -> str:
    cargo = [
        os.environ.get("CARGO", "cargo"),
        "test",
        "--locked",
        "--no-run",
        "--test",
        test,
    ]
    cargo += ["--target-dir", str(WORK), "--message-format", "json-render-diagnostics"]
    built = subprocess.run(cargo, cwd=COPY, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stderr)
    messages = map(json.loads, built.stdout.splitlines())
    return next(
        str(m["executable"])
        for m in messages
        if m.get("target", {}).get("name") == test
    )


def is_caught(mutation: Mutation) -> bool:
    copy_with(mutation)
    test, test_filter = mutation.test
    command = [build(test), test_filter]
    log, began = WORK / f"{mutation.name}.log", time.monotonic()
    with log.open("w") as output:
        run = subprocess.run(
            command,
            cwd=COPY,
            env=os.environ
            # The fault run finds the Python and Java clients' libraries there.
            | {"CARGO_TARGET_DIR": str(ROOT / "target")}
            | {"DLOCK_SEEDS": mutation.seeds, "DLOCK_PROMISE": mutation.promise},
            stdout=output,
            stderr=output,
            check=False,
        )
    # A crash or a failed assertion is not the checker's verdict.
    pattern = rf"(DLOCK_SEEDS=\S+ )?{mutation.promise} was broken"
    verdict = re.search(pattern, log.read_text())
    caught = verdict if run.returncode != 0 else None
    outcome = f"caught by {test}: {caught[0]}" if caught else f"NOT CAUGHT by {test}"
    print(
        f"{mutation.name:24} {outcome} ({time.monotonic() - began:.0f} s, {log.name})",
        flush=True,
    )
    return caught is not None


def main(arguments: list[str]) -> int:
    for mutation in MUTATIONS:
        mutation.applied()
    if arguments == ["--check"]:
        return 0
    known = {mutation.name: mutation for mutation in MUTATIONS}
    if not set(arguments) <= set(known):
        sys.exit(f"{__doc__}\nThe names are {', '.join(known)}.")
    results = [is_caught(known[name]) for name in arguments or known]
    print(f"{sum(results)} of {len(results)} caught. The logs are in {WORK}.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
