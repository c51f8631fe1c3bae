package dlock

import (
	"context"
	"errors"
	"sync"
	"time"
)

const (
	// stoppingTime is kept spare, before anybody else could count the lease as over.
	stoppingTime = 40 * time.Millisecond
	// Go's timers stop while the machine is suspended, so the clock is read at least this often.
	longestSleep = time.Second
)

// renewAt is when a third of the lease has passed.
func (a claimAnswer) renewAt() time.Duration {
	return a.sent + a.ValidFor.duration() - a.Lease.duration()*2/3
}

// lostAt is when the lock counts as lost without a renewal. It allows for clocks whose rates differ
// by 2%, and leaves the work a twelfth of the lease to stop.
func (a claimAnswer) lostAt() time.Duration {
	validFor := a.ValidFor.duration()
	return a.sent + validFor - validFor/50 - stoppingTime - a.Lease.duration()/12
}

// A Guard is a held lock. It is renewed in the background until it is released, and is safe for
// concurrent use.
type Guard struct {
	claim claim
	token uint64
	ctx   context.Context
	end   context.CancelCauseFunc

	mutex       sync.Mutex
	grant       claimAnswer
	lastFailure error

	releaseOnce  sync.Once
	releaseError error
}

func newGuard(parent context.Context, claim claim, grant claimAnswer) *Guard {
	g := &Guard{claim: claim, token: grant.FencingToken, grant: grant}
	g.ctx, g.end = context.WithCancelCause(context.WithoutCancel(parent))
	go g.keep(grant)
	return g
}

// Token is the fencing token. Send it with each write, so that the resource can refuse a lower one.
func (g *Guard) Token() uint64 {
	return g.token
}

// Context ends when the lock is released or cannot be kept, and [context.Cause] then says why. If
// renewals fail, it ends a twelfth of a lease before another can be granted the lock.
func (g *Guard) Context() context.Context {
	return g.ctx
}

// Held reports whether it is safe to work at this instant. It reads the clock, so it is right even
// when the process has just been thawed and no timer has fired yet.
func (g *Guard) Held() bool {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.checkDeadline()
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
		g.releaseError = g.claim.release(keepFor)
		if cause := context.Cause(g.ctx); cause != ErrReleased {
			g.releaseError = cause
		}
	})
	return g.releaseError
}

// checkDeadline ends the context if the deadline has passed, and reports whether the lock is still
// held. The caller holds the mutex.
func (g *Guard) checkDeadline() bool {
	if now() >= g.grant.lostAt() {
		cause := "no answer came"
		if g.lastFailure != nil {
			cause = g.lastFailure.Error()
		}
		g.end(errorf(ErrLost, "it was not renewed in time: %s", cause))
	}
	return g.ctx.Err() == nil
}

type renewal struct {
	grant claimAnswer
	err   error
}

// keep renews the grant until the context ends.
func (g *Guard) keep(grant claimAnswer) {
	for g.Held() {
		grant = g.renewOnce(grant)
	}
}

// renewOnce returns the next grant, or the same one if the context ends first. A slow try is not
// given up when the next one starts, because either may be the one that answers.
func (g *Guard) renewOnce(grant claimAnswer) claimAnswer {
	tries, cancelTries := context.WithCancel(g.ctx)
	defer cancelTries()
	claim, answers, nextTry := g.claim, make(chan renewal), grant.renewAt()
	claim.lease = grant.Lease.duration()
	for g.Held() {
		if now() >= nextTry {
			nextTry = now() + claim.lease/5
			go func() {
				next, err := claim.renew(tries, g.token)
				select {
				case answers <- renewal{next, err}:
				case <-tries.Done():
				}
			}()
		}
		alarm := time.NewTimer(min(min(nextTry, grant.lostAt())-now(), longestSleep))
		select {
		case <-g.ctx.Done():
		case <-alarm.C:
		case answer := <-answers:
			if g.record(answer) {
				alarm.Stop()
				return answer.grant
			}
			nextTry = min(nextTry, now()+claim.lease/60)
		}
		alarm.Stop()
	}
	return grant
}

// record takes in the answer to a renewal, and reports whether that extended the grant.
func (g *Guard) record(answer renewal) bool {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	switch {
	case !g.checkDeadline():
		// The lock stays lost, even if a late renewal has succeeded.
		return false
	case answer.err == nil:
		g.grant = answer.grant
	case errors.Is(answer.err, ErrLost):
		g.end(answer.err)
	case errors.Is(answer.err, ErrNotOwner):
		g.end(errorf(ErrLost, "%w", answer.err))
	}
	g.lastFailure = answer.err
	return answer.err == nil
}
