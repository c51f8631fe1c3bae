#!/usr/bin/env bash
# claim.sh LOCK: waits for the lock, renews it once, and releases it.
# To run a command while the lock is held, use `dlock run`, which also stops the command in time.
set -euo pipefail

id=$(</proc/sys/kernel/random/uuid)
claim=$DLOCK_SERVER/v1/namespaces/$DLOCK_NAMESPACE/locks/$1/claims/$id

api() {
  curl --silent --show-error --fail-with-body --max-time 15 --retry 3 --cacert "$DLOCK_CA_FILE" \
    --header @- "$@" <<<"Authorization: Bearer $(<"$DLOCK_TOKEN_FILE")"
}

trap 'api -X DELETE "$claim"' EXIT

answer=
until [[ $answer =~ \"state\":\"Held\",\"fencingToken\":([0-9]+) ]]; do
  answer=$(api -X PUT "$claim?wait=10s") || { echo "$answer" >&2 && exit 1; }
done
token=${BASH_REMATCH[1]}
echo "working with token $token"

api -X PUT "$claim" --data "{\"fencingToken\": $token}"
