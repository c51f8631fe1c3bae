package dlock

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// The kinds of error, for [errors.Is].
var (
	// ErrNotAcquired means that the wait ended first. The message says who holds the lock.
	ErrNotAcquired = errors.New("dlock: not acquired")
	// ErrLost means that the lock could not be kept, and that the work must stop.
	ErrLost = errors.New("dlock: the lock was lost")
	// ErrRevoked means that the lock was revoked or deleted. Such an error is an [ErrLost] too.
	ErrRevoked = fmt.Errorf("%w by revocation", ErrLost)
	// ErrReleased is the cause with which a guard's context ends when the guard is released.
	ErrReleased = errors.New("dlock: the lock was released")
	// ErrUnreachable means that the operator or its backend did not answer.
	ErrUnreachable = errors.New("dlock: unreachable")
	// ErrInvalid means bad input.
	ErrInvalid = errors.New("dlock: invalid")
	// ErrFull means that a limit was reached. The message names it.
	ErrFull = errors.New("dlock: full")
	// ErrRefused means that a token, certificate or setting is wrong, or that the DistributedLock
	// does not exist.
	ErrRefused = errors.New("dlock: refused")
	// ErrNotOwner means that the claim belongs to another pod or ServiceAccount.
	ErrNotOwner = errors.New("dlock: not the owner")
	// ErrCorrupt means that the stored lock is damaged, or comes from a newer release.
	ErrCorrupt = errors.New("dlock: corrupt")
)

var problemKinds = map[string]error{
	"urn:dlock:invalid":            ErrInvalid,
	"urn:dlock:too-large":          ErrInvalid,
	"urn:dlock:unauthenticated":    ErrRefused,
	"urn:dlock:forbidden":          ErrRefused,
	"urn:dlock:not-found":          ErrRefused,
	"urn:dlock:method-not-allowed": ErrRefused,
	"urn:dlock:refused":            ErrRefused,
	"urn:dlock:not-owner":          ErrNotOwner,
	"urn:dlock:lost":               ErrLost,
	"urn:dlock:revoked":            ErrRevoked,
	"urn:dlock:full":               ErrFull,
	"urn:dlock:corrupt":            ErrCorrupt,
	"urn:dlock:unavailable":        ErrUnreachable,
}

func errorf(kind error, format string, arguments ...any) error {
	return fmt.Errorf("%w: %w", kind, fmt.Errorf(format, arguments...))
}

// answerError interprets an answer whose status is not a success.
func answerError(server string, status int, body []byte) error {
	var problem struct{ Type, Detail string }
	if json.Unmarshal(body, &problem) == nil && problemKinds[problem.Type] != nil {
		return errorf(problemKinds[problem.Type], "%s", problem.Detail)
	}
	// Any other answer comes from a proxy, such as a service mesh, or from a newer operator.
	kind := ErrRefused
	if status >= 500 || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests {
		kind = ErrUnreachable
	}
	return errorf(kind, "%s answered %d: %.300q", server, status, strings.TrimSpace(string(body)))
}
