package dlock

// These tests take several locks together, from a server that plays the operator.

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const waiting = `{"state": "Waiting", "leaseMs": 60000, "holders": [{"name": "bob", "mode": "Exclusive"}]}`

// lockOf gives the name of the lock that a request is for, followed by its tag if it has one.
func lockOf(r *http.Request) string {
	return strings.TrimSpace(strings.Split(r.URL.Path, "/")[5] + " " + r.URL.Query().Get("tag"))
}

func located(key, backend string) (int, string) {
	return 200, fmt.Sprintf(`{"key": %q, "backend": %q}`, key, backend)
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func (s site) wantReleases(t *testing.T, wanted ...string) {
	t.Helper()
	var got []string
	for len(s.releases) > 0 {
		got = append(got, lockOf(<-s.releases))
	}
	if slices.Sort(got); !slices.Equal(got, wanted) {
		t.Errorf("it released %q, and not %q", got, wanted)
	}
}

func TestLocksAreTakenByKeyThenBackendThenTag(t *testing.T) {
	locations := map[string]location{"a": {"team/k2", "mysql"}, "b": {"team/k1", "redis"}, "c": {"team/k1", "mysql"}}
	var mutex sync.Mutex
	var joins []string
	var reads atomic.Int32
	s := newSite(t, func(c call) (int, string) {
		if c.Method == http.MethodGet {
			if reads.Add(1) == 1 {
				return problem(503, "unavailable")
			}
			found := locations[lockOf(c.Request)]
			return located(found.Key, found.Backend)
		}
		mutex.Lock()
		defer mutex.Unlock()
		joins = append(joins, lockOf(c.Request))
		return 200, fmt.Sprintf(`{"state": "Held", "fencingToken": %d, "slot": %[1]d, "validForMs": 60000, "leaseMs": 60000}`, len(joins))
	})
	// In UTF-16, the last two tags would be in the other order.
	guard, err := s.Acquire(patient(t), "a", And("b"), And("c", Tag("9"), And("c", Tag("10"))), And("c"),
		And("c", Tag("\U0001F512")), And("c", Tag("\uFF21")))
	if err != nil {
		t.Fatal(err)
	}
	defer guard.Release()
	if wanted := []string{"c", "c 10", "c 9", "c \uFF21", "c \U0001F512", "b", "a"}; !slices.Equal(joins, wanted) {
		t.Errorf("it took %q", joins)
	}
	if !slices.Equal(guard.Tokens(), []uint64{7, 6, 3, 2, 1, 5, 4}) || guard.Token() != 7 || guard.Slot() != 7 {
		t.Errorf("it has the tokens %v and the slot %d", guard.Tokens(), guard.Slot())
	}
	if reads.Load() != 4 {
		t.Errorf("it made %d reads for three names and one failure", reads.Load())
	}
}

func TestALockThatIsNamedTwiceIsTakenOnceAndExclusively(t *testing.T) {
	var calls atomic.Int32
	s := newSite(t, func(c call) (int, string) {
		if calls.Add(1) > 1 || c.Method != http.MethodPut || c.Mode != "" {
			return problem(400, "invalid")
		}
		return held(7, 60_000)
	})
	guard, err := s.Acquire(patient(t), "a", Shared(), And("a"), And("a", Shared()))
	if err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(guard.Tokens(), []uint64{7, 7, 7}) || guard.Release() != nil {
		t.Errorf("it has the tokens %v", guard.Tokens())
	}
	s.wantReleases(t, "a")
}

func TestLocksThatCannotBeOrderedAreRefusedBeforeAnyIsTaken(t *testing.T) {
	s := newSite(t, func(c call) (int, string) {
		switch {
		case c.Method != http.MethodGet:
			t.Errorf("it claimed %s", lockOf(c.Request))
		case lockOf(c.Request) == "old":
			return 200, `{"holders": []}`
		case lockOf(c.Request) != "missing":
			return located("team/one", "redis")
		}
		return problem(404, "not-found")
	})
	var tooMany []Option
	for tag := range maxLocksTogether {
		tooMany = append(tooMany, And("a", Tag(fmt.Sprint(tag))))
	}
	for _, test := range []struct {
		options []Option
		kind    error
		text    string
	}{
		{tooMany, ErrInvalid, "at most 32"},
		{[]Option{And("alias")}, ErrInvalid, "a and alias are the same lock"},
		{[]Option{And("team/b")}, ErrInvalid, "without a namespace"},
		{[]Option{And("b", Tag("\xff"))}, ErrInvalid, "UTF-8"},
		{[]Option{And("old")}, ErrRefused, "too old"},
		{[]Option{And("missing")}, ErrRefused, "the cause"},
	} {
		_, err := s.Acquire(patient(t), "a", test.options...)
		if wantError(t, err, test.kind); !strings.Contains(fmt.Sprint(err), test.text) {
			t.Errorf("wanted %q, and got %v", test.text, err)
		}
	}
}

func TestAnOutageWhileOrderingEndsWithTheContext(t *testing.T) {
	s := newSite(t, func(call) (int, string) { return problem(503, "unavailable") })
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	_, err := s.Acquire(ctx, "a", And("b"))
	wantError(t, err, ErrUnreachable, context.DeadlineExceeded)
}

func TestATryThatFailsKeepsNoLock(t *testing.T) {
	s := newSite(t, func(c call) (int, string) {
		if lockOf(c.Request) == "a 1" {
			return held(7, 60_000)
		}
		return 202, waiting
	})
	_, err := s.TryAcquire(patient(t), "a", Tag("3"), And("a", Tag("2")), And("a", Tag("1")))
	wantError(t, err, ErrNotAcquired)
	s.wantReleases(t, "a 1", "a 2")
}

func TestLosingOneLockEndsTheGuardButTheOtherIsRenewedUntilTheRelease(t *testing.T) {
	var renewals atomic.Int32
	renewed := make(chan struct{})
	s := newSite(t, func(c call) (int, string) {
		switch {
		case c.FencingToken == 0:
		case lockOf(c.Request) == "a 2":
			return problem(410, "revoked")
		case renewals.Add(1) == 3:
			close(renewed)
		}
		return held(7, 1500)
	})
	guard, err := s.Acquire(patient(t), "a", Tag("1"), And("a", Tag("2")))
	if err != nil {
		t.Fatal(err)
	}
	cause := awaitEnd(t, guard)
	if wantError(t, cause, ErrRevoked); guard.Held() || !strings.Contains(cause.Error(), "a [2]") {
		t.Errorf("it ended with %v", cause)
	}
	select {
	case <-renewed:
	case <-time.After(patience):
		t.Error("the other lock was not renewed")
	}
	wantError(t, guard.Release(), ErrRevoked)
	s.wantReleases(t, "a 1", "a 2")
}

func TestALossDuringTheWaitStartsItAgainFromTheFirstLock(t *testing.T) {
	var grants atomic.Int32
	s := newSite(t, func(c call) (int, string) {
		switch isFirst := lockOf(c.Request) == "a 1"; {
		case c.FencingToken != 0:
			return problem(410, "lost")
		case isFirst && grants.Add(1) == 1:
			return held(7, 1500)
		case isFirst:
			return held(8, 60_000)
		case grants.Load() > 1:
			return held(9, 60_000)
		case c.URL.Query().Has("wait"):
			<-c.Context().Done()
		}
		return 202, waiting
	})
	guard, err := s.Acquire(patient(t), "a", Tag("1"), And("a", Tag("2")))
	if err != nil {
		t.Fatal(err)
	}
	defer guard.Release()
	if !slices.Equal(guard.Tokens(), []uint64{8, 9}) || !guard.Held() {
		t.Errorf("it has the tokens %v", guard.Tokens())
	}
	s.wantReleases(t, "a 1", "a 2")
}
