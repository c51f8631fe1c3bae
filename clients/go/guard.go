package dlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// A Guard is a held lock, or several that were taken together. It is renewed in the background until
// it is released, and is safe for concurrent use.
type Guard struct {
	// If one lock is lost, the others are still renewed, since the work may not have stopped yet.
	renewers []*renewer
	tokens   []uint64
	slot     int
	ctx      context.Context
	end      context.CancelCauseFunc

	releaseOnce  sync.Once
	releaseError error
}

// newGuard makes a guard that has no lock yet, for the locks that a caller named.
func newGuard(parent context.Context, named []claim) *Guard {
	g := &Guard{tokens: make([]uint64, len(named))}
	g.ctx, g.end = context.WithCancelCause(context.WithoutCancel(parent))
	return g
}

// add starts to renew the grant of one of the named locks.
func (g *Guard) add(named []claim, granted claim, grant claimAnswer) {
	for index, other := range named {
		if granted.hasSameName(other) {
			g.tokens[index] = grant.FencingToken
		}
	}
	if granted.hasSameName(named[0]) {
		g.slot = grant.Slot
	}
	onEnd := g.end
	if len(named) > 1 {
		onEnd = func(cause error) { g.end(fmt.Errorf("%v: %w", granted, cause)) }
	}
	g.renewers = append(g.renewers, startRenewer(granted, grant, onEnd))
}

// Token is the fencing token. Send it with each write, so that the resource can refuse a lower one.
// Of several locks, it is the token of the one that was named first.
func (g *Guard) Token() uint64 {
	return g.tokens[0]
}

// Tokens has one fencing token for each lock, in the order in which they were named; see [And].
func (g *Guard) Tokens() []uint64 {
	return slices.Clone(g.tokens)
}

// Slot is a number from 0 to one less than the lock's permits, which no other holder has. It is
// always 0 on a lock with one permit. Of several locks, it is the slot in the one named first.
func (g *Guard) Slot() int {
	return g.slot
}

// Context ends when the lock is released or cannot be kept, and [context.Cause] then says why. If
// renewals fail, it ends a twelfth of a lease before another can be granted the lock.
func (g *Guard) Context() context.Context {
	return g.ctx
}

// Held reports whether it is safe to work at this instant. It reads the clock, so it is right even
// when the process has just been thawed and no timer has fired yet.
func (g *Guard) Held() bool {
	for _, renewer := range g.renewers {
		if !renewer.held() {
			return false
		}
	}
	return g.ctx.Err() == nil
}

// Release ends the guard's context and releases the lock, trying for up to a lease. It returns an
// [ErrLost] if the lock had been lost. After any other error, the claim is left to expire. Further
// calls return the same result.
func (g *Guard) Release() error {
	return g.ReleaseAfter(0)
}

// ReleaseAfter is like [Guard.Release], but leaves the lock taken until keepFor after its grant.
func (g *Guard) ReleaseAfter(keepFor time.Duration) error {
	g.releaseOnce.Do(func() {
		g.Held() // Notes a deadline that has just passed.
		g.end(ErrReleased)
		results := make(chan error)
		for _, renewer := range g.renewers {
			renewer.end(ErrReleased)
			go func() { results <- renewer.claim.release(keepFor) }()
		}
		for range g.renewers {
			g.releaseError = errors.Join(g.releaseError, <-results)
		}
		if cause := context.Cause(g.ctx); cause != ErrReleased {
			g.releaseError = cause
		}
	})
	return g.releaseError
}
