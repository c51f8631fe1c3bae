#!/usr/bin/env bash
# count.sh DLOCK PORT LOCK LEASE: the shell's part in the counter test. README.md has the steps.
set -euo pipefail

if [[ $1 == --add-one ]]; then
  exec 3<>"/dev/tcp/127.0.0.1/$2"
  echo "read $DLOCK_FENCING_TOKEN" >&3
  read -r value <&3
  sleep 0.02
  echo "write $DLOCK_FENCING_TOKEN $((value + 1))" >&3
  read -r _ <&3
  exit
fi

while true; do
  # A run fails if it loses the lock.
  "$1" run --holder shell --lease "$4" "$3" -- "$0" --add-one "$2" || true
done
