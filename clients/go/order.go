package dlock

// Every caller takes its locks in one order, and keeps those that it has while it waits for the
// next, so no waits can form a cycle. The order must be that of src/client/several.rs, which all
// the other clients use.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

const maxLocksTogether = 32

// A location is where a lock is kept, whichever DistributedLock names it.
type location struct{ Key, Backend string }

// order gives one claim for each of the named locks, sorted by key, backend and tag.
func order(ctx context.Context, named []claim, onlyTries bool) ([]claim, error) {
	claims, err := distinct(named)
	if err != nil {
		return nil, err
	}
	locations := map[string]location{}
	if slices.ContainsFunc(claims, func(c claim) bool { return c.lock != claims[0].lock }) {
		for _, c := range claims {
			if _, isKnown := locations[c.lock]; isKnown {
				continue
			}
			if locations[c.lock], err = locateThroughOutage(ctx, c, onlyTries); err != nil {
				return nil, err
			}
		}
	}
	compare := func(a, b claim) int {
		first, second := locations[a.lock], locations[b.lock]
		return cmp.Or(cmp.Compare(first.Key, second.Key), cmp.Compare(first.Backend, second.Backend), compareTags(a.tag, b.tag))
	}
	slices.SortStableFunc(claims, compare)
	for index, next := range claims[1:] {
		if compare(claims[index], next) == 0 {
			return nil, errorf(ErrInvalid, "%v and %v are the same lock: name only one", claims[index], next)
		}
	}
	return claims, nil
}

// distinct keeps one claim for each name and tag, since a second would wait for the first. An
// exclusive claim replaces a shared one.
func distinct(named []claim) ([]claim, error) {
	var kept []claim
	for _, c := range named {
		switch index := slices.IndexFunc(kept, c.hasSameName); {
		case index < 0:
			kept = append(kept, c)
		case kept[index].request.Mode == "Shared":
			kept[index] = c
		}
		if len(kept) > maxLocksTogether {
			return nil, errorf(ErrInvalid, "at most %d locks can be taken together", maxLocksTogether)
		}
	}
	return kept, nil
}

// compareTags puts the lock without a tag first, and compares tags byte for byte.
func compareTags(a, b *string) int {
	switch {
	case a == nil && b == nil:
		return 0
	case a == nil:
		return -1
	case b == nil:
		return 1
	}
	return cmp.Compare(*a, *b)
}

// locateThroughOutage repeats its request for as long as a claim would be tried.
func locateThroughOutage(ctx context.Context, c claim, onlyTries bool) (location, error) {
	timeout, retry, began := firstTimeout, firstRetry, now()
	for {
		try, cancel := context.WithTimeout(ctx, timeout)
		found, err := c.locate(try)
		if try.Err() != nil {
			timeout = min(timeout*2, assumedLease)
		}
		cancel()
		if !errors.Is(err, ErrUnreachable) || onlyTries && now() > began+tryPatience && ctx.Err() == nil {
			return found, err
		}
		if !sleep(ctx, retry) {
			return found, fmt.Errorf("%w: %w", err, ctx.Err())
		}
		retry = min(retry*2, longestRetry)
	}
}
