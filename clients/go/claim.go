package dlock

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

const (
	// assumedLease stands in for the lease until the operator has named it.
	assumedLease   = 15 * time.Second
	longestOverdue = 1500 * time.Millisecond
	longestAnswer  = 4 << 20
)

// A claim is one place in a lock's queue. Its methods are the requests of the claim API.
type claim struct {
	routes  *routes
	lock    string
	tag     *string
	id      string
	request claimRequest
	lease   time.Duration
}

func (c claim) hasSameName(other claim) bool {
	return c.lock == other.lock && compareTags(c.tag, other.tag) == 0
}

func (c claim) String() string {
	if c.tag == nil {
		return c.lock
	}
	return fmt.Sprintf("%s [%s]", c.lock, *c.tag)
}

type claimRequest struct {
	Holder       string `json:"holder,omitempty"`
	Mode         string `json:"mode,omitempty"`
	Priority     int32  `json:"priority,omitempty"`
	FencingToken uint64 `json:"fencingToken,omitempty"`
}

type claimAnswer struct {
	State         string
	FencingToken  uint64
	Slot          int
	ValidFor      millis  `json:"validForMs"`
	Lease         millis  `json:"leaseMs"`
	PausedFor     *millis `json:"pausedForMs"`
	WorthWatching *millis `json:"worthWatchingMs"`
	Holders       []holderInfo
	// sent is when the request was sent. Every deadline counts from then.
	sent time.Duration
}

type holderInfo struct{ Name, Mode string }

type millis int64

func (m millis) duration() time.Duration { return time.Duration(m) * time.Millisecond }

func (a claimAnswer) isHeld() bool { return a.State == "Held" }

func newID() string {
	var id [16]byte
	if _, err := rand.Read(id[:]); err != nil {
		panic(err)
	}
	return hex.EncodeToString(id[:])
}

// join enters the queue or stays in it, and waits for the grant for at most wait.
func (c claim) join(ctx context.Context, wait time.Duration) (claimAnswer, error) {
	return c.put(ctx, c.request, wait)
}

func (c claim) renew(ctx context.Context, grant claimAnswer) (claimAnswer, error) {
	token := grant.FencingToken
	answer, err := c.put(ctx, claimRequest{FencingToken: token}, 0)
	if err == nil && !(answer.isHeld() && answer.FencingToken == token) {
		err = errorf(ErrLost, "the grant with token %d has ended", token)
	} else if err == nil && answer.Slot != grant.Slot {
		// A failover can lose the write that gave the claim its slot.
		err = errorf(ErrLost, "the backend lost its slot")
	}
	return answer, err
}

// release tries for up to a lease, after which the claim has expired anyway.
func (c claim) release(keepFor time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.lease)
	defer cancel()
	query := url.Values{}
	if keepFor > 0 {
		query.Set("keepFor", inMillis(keepFor))
	}
	for timeout := c.lease / 4; ; timeout = min(timeout*2, c.lease) {
		try, cancelTry := context.WithTimeout(ctx, timeout)
		_, err := c.send(try, http.MethodDelete, "/claims/"+c.id, query, nil, 0)
		cancelTry()
		if !errors.Is(err, ErrUnreachable) || !sleep(ctx, c.lease/60) {
			return err
		}
	}
}

func (c claim) put(ctx context.Context, request claimRequest, wait time.Duration) (claimAnswer, error) {
	answer := claimAnswer{sent: now()}
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	if body, err = c.send(ctx, http.MethodPut, "/claims/"+c.id, url.Values{}, body, wait); err != nil {
		return answer, err
	}
	err = json.Unmarshal(body, &answer)
	isComplete := answer.isHeld() && answer.FencingToken > 0 || answer.State == "Waiting"
	if err != nil || !isComplete || answer.Lease <= 0 {
		return answer, errorf(ErrRefused, "the server does not answer as dlock does: %.300q", body)
	}
	return answer, nil
}

// locate asks where the lock is kept.
func (c claim) locate(ctx context.Context) (location, error) {
	var found location
	c.tag = nil
	body, err := c.send(ctx, http.MethodGet, "", url.Values{}, nil, 0)
	switch {
	case err != nil:
		return found, err
	case json.Unmarshal(body, &found) != nil:
		return found, errorf(ErrRefused, "the server does not answer as dlock does: %.300q", body)
	case found.Key == "":
		return found, errorf(ErrRefused, "the operator is too old to order several locks")
	}
	return found, nil
}

// send makes one request, to the lock's path followed by subpath. If that fails or hangs, later
// requests go to the next replica.
func (c claim) send(ctx context.Context, method, subpath string, query url.Values, body []byte, wait time.Duration) ([]byte, error) {
	if c.tag != nil {
		query.Set("tag", *c.tag)
	}
	if wait > 0 {
		query.Set("wait", inMillis(wait))
	}
	route, sent := c.routes.current(), now()
	// A guard tries again after a fifth of its lease, so the route must change before then.
	overdue := time.AfterFunc(wait+min(longestOverdue, c.lease/6), func() { c.routes.leave(route) })
	defer overdue.Stop()

	path := fmt.Sprintf("/v1/namespaces/%s/locks/%s%s?%s",
		url.PathEscape(route.namespace), url.PathEscape(c.lock), subpath, query.Encode())
	status, answer, err := route.exchange(ctx, method, path, body)
	var untrusted *tls.CertificateVerificationError
	switch {
	case errors.As(err, &untrusted):
		c.routes.leave(route)
		return nil, errorf(ErrRefused, "cannot trust the operator at %s: %v; check the CA file", route.server, untrusted.Err)
	case err != nil && ctx.Err() != nil:
		err = errorf(ErrUnreachable, "the operator at %s did not answer in time", route.server)
		// A caller that cancels a wait has found nothing wrong with the replica.
		if now() < sent+wait {
			return nil, err
		}
	case err != nil:
		err = errorf(ErrUnreachable, "cannot reach the operator at %s: %v", route.server, err)
	case status/100 != 2:
		err = answerError(route.server, status, answer)
	}
	if errors.Is(err, ErrUnreachable) {
		c.routes.leave(route)
	}
	return answer, err
}

// exchange follows no redirect, so the token goes to the configured servers alone.
func (r route) exchange(ctx context.Context, method, path string, body []byte) (int, []byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, r.server+path, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Authorization", "Bearer "+r.token)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "dlock-go")
	response, err := r.pool.RoundTrip(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, longestAnswer))
	return response.StatusCode, answer, err
}

func inMillis(duration time.Duration) string {
	return fmt.Sprintf("%dms", (duration-1).Milliseconds()+1)
}

// sleep reports whether the whole duration passed before ctx ended.
func sleep(ctx context.Context, duration time.Duration) bool {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-timer.C:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
