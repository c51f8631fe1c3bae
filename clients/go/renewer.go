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

// A renewer keeps one grant, until it is lost or end is called.
type renewer struct {
	claim claim
	ctx   context.Context
	end   context.CancelCauseFunc

	mutex       sync.Mutex
	grant       claimAnswer
	lastFailure error
}

// startRenewer calls onEnd with the cause before the renewer first reports that it does not hold.
func startRenewer(claim claim, grant claimAnswer, onEnd func(error)) *renewer {
	ctx, cancel := context.WithCancelCause(context.Background())
	r := &renewer{claim: claim, ctx: ctx, grant: grant}
	r.end = func(cause error) {
		onEnd(cause)
		cancel(cause)
	}
	go r.keep(grant)
	return r
}

func (r *renewer) held() bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.checkDeadline()
}

// checkDeadline ends the context if the deadline has passed, and reports whether the lock is still
// held. The caller holds the mutex.
func (r *renewer) checkDeadline() bool {
	if now() >= r.grant.lostAt() {
		cause := "no answer came"
		if r.lastFailure != nil {
			cause = r.lastFailure.Error()
		}
		r.end(errorf(ErrLost, "it was not renewed in time: %s", cause))
	}
	return r.ctx.Err() == nil
}

type renewal struct {
	grant claimAnswer
	err   error
}

// keep renews the grant until the context ends.
func (r *renewer) keep(grant claimAnswer) {
	for r.held() {
		grant = r.renewOnce(grant)
	}
}

// renewOnce returns the next grant, or the same one if the context ends first. A slow try is not
// given up when the next one starts, because either may be the one that answers.
func (r *renewer) renewOnce(grant claimAnswer) claimAnswer {
	tries, cancelTries := context.WithCancel(r.ctx)
	defer cancelTries()
	claim, answers, nextTry := r.claim, make(chan renewal), grant.renewAt()
	claim.lease = grant.Lease.duration()
	for r.held() {
		if now() >= nextTry {
			nextTry = now() + claim.lease/5
			go func() {
				next, err := claim.renew(tries, grant)
				select {
				case answers <- renewal{next, err}:
				case <-tries.Done():
				}
			}()
		}
		alarm := time.NewTimer(min(min(nextTry, grant.lostAt())-now(), longestSleep))
		select {
		case <-r.ctx.Done():
		case <-alarm.C:
		case answer := <-answers:
			if r.record(answer) {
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
func (r *renewer) record(answer renewal) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	switch {
	case !r.checkDeadline():
		// The lock stays lost, even if a late renewal has succeeded.
		return false
	case answer.err == nil:
		r.grant = answer.grant
	case errors.Is(answer.err, ErrLost):
		r.end(answer.err)
	case errors.Is(answer.err, ErrNotOwner):
		r.end(errorf(ErrLost, "%w", answer.err))
	}
	r.lastFailure = answer.err
	return answer.err == nil
}
