package dlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// firstTimeout is how long an answer may take beyond the wait that the request asked for. The
	// time doubles after each request that gets no answer.
	firstTimeout = 2 * time.Second
	shortestPoll = 300 * time.Millisecond
	longestPoll  = time.Minute
	firstRetry   = 20 * time.Millisecond
	longestRetry = time.Second
	// tryPatience is how long TryAcquire repeats requests that fail.
	tryPatience = 3 * time.Second
	// grantMargin is the time for a grant to arrive, once a dead holder's lease or a pause is over.
	grantMargin = time.Second
	// leavingTime is how long a call that failed waits to see its claim leave the queue.
	leavingTime = time.Second
)

// Acquire waits for the lock until ctx ends, through outages too. The guard keeps the values of ctx,
// but outlives it.
//
// When ctx ends first, the error wraps ctx.Err(), together with [ErrNotAcquired] if the claim was
// in the queue and [ErrUnreachable] if that is not known. Leaving the queue may take a second more.
func (c *Client) Acquire(ctx context.Context, name string, options ...Option) (*Guard, error) {
	return c.acquire(ctx, name, options, false)
}

// TryAcquire takes the lock if it is free, and otherwise fails with [ErrNotAcquired].
//
// If the only obstacle is a holder that has stopped renewing, or the backend's pause after a
// failover, it waits for up to one lease or pause. Use ctx for a strict limit.
func (c *Client) TryAcquire(ctx context.Context, name string, options ...Option) (*Guard, error) {
	return c.acquire(ctx, name, options, true)
}

func (c *Client) acquire(ctx context.Context, name string, options []Option, onlyTries bool) (*Guard, error) {
	named := describe(name, options)
	for index, claim := range named {
		switch {
		case claim.lock == "" || strings.Contains(claim.lock, "/"):
			return nil, errorf(ErrInvalid, "%q is not the name of a DistributedLock; give it without a namespace", claim.lock)
		case claim.tag != nil && !utf8.ValidString(*claim.tag):
			return nil, errorf(ErrInvalid, "the tag %q is not UTF-8", *claim.tag)
		}
		named[index].routes = c.routes
	}
	if ctx.Err() != nil {
		return nil, errorf(ErrNotAcquired, "%w", ctx.Err())
	}
	ordered, err := order(ctx, named, onlyTries)
	if err != nil {
		return nil, err
	}
	for {
		guard := newGuard(ctx, named)
		err := takeInOrder(ctx, guard, named, ordered, onlyTries)
		if err == nil {
			return guard, nil
		}
		if !errors.Is(err, ErrLost) || onlyTries {
			return nil, err
		}
	}
}

// takeInOrder gives the guard all of the locks, or releases those that it got. It fails with an
// [ErrLost] as soon as one that was already taken is lost.
func takeInOrder(ctx context.Context, guard *Guard, named, ordered []claim, onlyTries bool) error {
	untilLoss, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(guard.Context(), cancel)()
	for _, claim := range ordered {
		claim.id = newID()
		w := waiter{claim: claim, onlyTries: onlyTries}
		grant, err := w.wait(untilLoss)
		if err == nil {
			guard.add(named, w.claim, grant)
			w.mayBeQueued = false
		}
		if !guard.Held() && (err == nil || ctx.Err() == nil) {
			err = context.Cause(guard.Context())
		}
		if err != nil {
			w.leave(guard)
			return err
		}
	}
	return nil
}

// A waiter keeps a claim in the queue until it is granted.
type waiter struct {
	claim     claim
	onlyTries bool
	// mayBeQueued is false while every request has been refused.
	mayBeQueued bool
	// A dead holder and a pause can each keep TryAcquire waiting only once, until these times.
	deadHolderEnds, pauseEnds time.Duration
}

func (w *waiter) wait(ctx context.Context) (claimAnswer, error) {
	// The first request does not wait, so that even a short wait learns the lease and the holders.
	var poll time.Duration
	timeout, retry, lastAnswer := firstTimeout, firstRetry, now()
	var obstacle error
	for {
		try, cancel := context.WithTimeout(ctx, poll+timeout)
		answer, err := w.claim.join(try, poll)
		timedOut := try.Err() != nil
		cancel()
		if err == nil {
			w.claim.lease = answer.Lease.duration()
		}
		switch {
		case err == nil && answer.isHeld():
			if now() < answer.renewAt()+w.claim.lease/3 {
				return answer, nil
			}
			// Too little of the lease is left to start work. Asking again renews the claim.
			err = errorf(ErrUnreachable, "the grant took too long to arrive")
		case err == nil:
			w.mayBeQueued, obstacle = true, notAcquired(w.claim.lock, answer)
			// Each request renews the claim. These times are short enough that a request which
			// hangs leaves time for another within the lease.
			poll, timeout = min(w.claim.lease*3/10, longestPoll), max(w.claim.lease/4, shortestPoll)
			retry, lastAnswer = firstRetry, now()
			if w.onlyTries {
				if !w.isWorthWaiting(answer) {
					return answer, obstacle
				}
				poll = shortestPoll
			}
			continue
		case errors.Is(err, ErrLost):
			// A claim that has ended never comes back, so another takes its place.
			go w.claim.release(0)
			w.claim.id = newID()
			err = errorf(ErrUnreachable, "the claim was dropped from the queue: %v", err)
		case !errors.Is(err, ErrUnreachable):
			return answer, err
		}
		w.mayBeQueued = true
		// A request that the caller cut short says nothing new about what is in the way.
		if obstacle == nil || ctx.Err() == nil {
			obstacle = err
		}
		if w.onlyTries && now() > lastAnswer+tryPatience && ctx.Err() == nil {
			return answer, obstacle
		}
		if !sleep(ctx, retry) {
			return answer, fmt.Errorf("%w: %w", obstacle, ctx.Err())
		}
		if timedOut {
			timeout = min(timeout*2, max(assumedLease, w.claim.lease))
		}
		retry = min(retry*2, longestRetry, max(poll, shortestPoll))
	}
}

// isWorthWaiting reports whether only a holder that looks dead, or a pause, blocks the claim. Those
// end only if somebody watches them to their end, so callers that all left at once would never get
// the lock.
func (w *waiter) isWorthWaiting(queue claimAnswer) bool {
	conflicts := func(holder holderInfo) bool { return holder.Mode != "Shared" || w.claim.request.Mode != "Shared" }
	if queue.WorthWatching == nil && slices.ContainsFunc(queue.Holders, conflicts) {
		return false
	}
	if w.deadHolderEnds == 0 && queue.WorthWatching != nil {
		w.deadHolderEnds = now() + queue.WorthWatching.duration() + grantMargin
	}
	if w.pauseEnds == 0 && queue.PausedFor != nil {
		w.pauseEnds = now() + queue.PausedFor.duration() + grantMargin
	}
	return now() < max(w.deadHolderEnds, w.pauseEnds)
}

// leave releases the claim, and the locks that were taken before it. It waits a little for that,
// since the caller may exit at once and its claims would then block others.
func (w *waiter) leave(taken *Guard) {
	left, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		// Release returns the second time only when the first call has finished.
		go taken.Release()
		if w.mayBeQueued {
			_ = w.claim.release(0)
		}
		_ = taken.Release()
	}()
	sleep(left, leavingTime)
}

func notAcquired(lock string, queue claimAnswer) error {
	var names []string
	for _, holder := range queue.Holders {
		names = append(names, holder.Name)
	}
	switch {
	case len(names) > 0:
		return errorf(ErrNotAcquired, "%s is held by %s", lock, strings.Join(names, ", "))
	case queue.PausedFor != nil:
		return errorf(ErrNotAcquired, "the backend of %s pauses grants for %v more", lock, queue.PausedFor.duration())
	}
	return errorf(ErrNotAcquired, "other claims on %s are ahead", lock)
}
