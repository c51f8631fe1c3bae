#!/bin/sh
# Stands in for the reader's program. It writes to a journal until the test gives it an exit status.
cd "$(dirname "$0")" || exit
while echo "$DLOCK_FENCING_TOKEN $DLOCK_HOLDER" >>journal; do
    if [ -s "exit-$DLOCK_FENCING_TOKEN" ]; then
        exit "$(cat "exit-$DLOCK_FENCING_TOKEN")"
    fi
    sleep 0.1
done
