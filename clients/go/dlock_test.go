package dlock

// These tests play the operator, to give answers that a real one cannot be made to give.

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"math/big"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

const patience = 30 * time.Second

type call struct {
	*http.Request
	claimRequest
}

type site struct {
	*Client
	config   Config
	releases chan *http.Request
}

func token(signature string) string {
	payload := `{"kubernetes.io": {"namespace": "team"}}`
	return "e30." + base64.RawURLEncoding.EncodeToString([]byte(payload)) + "." + signature
}

func write(t *testing.T, path, content string) {
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// newSite starts a server that answers each PUT or GET with what put returns.
func newSite(t *testing.T, put func(call) (int, string)) site {
	releases := make(chan *http.Request, 100)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodDelete {
			releases <- r
			w.WriteHeader(http.StatusNoContent)
			return
		}
		c := call{Request: r}
		body, _ := io.ReadAll(r.Body)
		_ = json.Unmarshal(body, &c.claimRequest)
		status, answer := put(c)
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(status)
		fmt.Fprint(w, answer)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	config := Config{server.URL, filepath.Join(t.TempDir(), "token"), filepath.Join(t.TempDir(), "ca")}
	write(t, config.TokenFile, "\ufeff"+token("first")+"\r\n")
	write(t, config.CAFile, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	client, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	return site{client, config, releases}
}

func (s site) acquire(t *testing.T) *Guard {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	guard, err := s.Acquire(ctx, "job")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = guard.Release() })
	return guard
}

func held(token, leaseMs int) (int, string) {
	return 200, fmt.Sprintf(`{"state": "Held", "fencingToken": %d, "validForMs": %d, "leaseMs": %[2]d}`, token, leaseMs)
}

func problem(status int, kind string) (int, string) {
	return status, `{"type": "urn:dlock:` + kind + `", "detail": "the cause"}`
}

func wantError(t *testing.T, err error, kinds ...error) {
	t.Helper()
	for _, kind := range kinds {
		if !errors.Is(err, kind) {
			t.Errorf("wanted %q, and got %v", kind, err)
		}
	}
}

func awaitEnd(t *testing.T, guard *Guard) error {
	select {
	case <-guard.Context().Done():
	case <-time.After(patience):
		t.Fatal("the guard's context did not end")
	}
	return context.Cause(guard.Context())
}

func TestTheDeadlineLeavesTimeForDriftAndForStopping(t *testing.T) {
	grant := claimAnswer{sent: 100 * time.Second, ValidFor: 22_000, Lease: 12_000}
	if got := grant.renewAt(); got != 114*time.Second {
		t.Errorf("it renews at %v", got)
	}
	if got := grant.lostAt(); got != 122*time.Second-(440+40+1000)*time.Millisecond {
		t.Errorf("it is lost at %v", got)
	}
}

func TestAGrantThatArrivesLateIsRenewedBeforeItIsUsed(t *testing.T) {
	var calls atomic.Int32
	s := newSite(t, func(call) (int, string) {
		if calls.Add(1) == 1 {
			time.Sleep(700 * time.Millisecond)
			return held(7, 900)
		}
		return held(8, 60_000)
	})
	if got := s.acquire(t).Token(); got != 8 {
		t.Errorf("it used the grant with token %d", got)
	}
}

func TestALateRenewalDoesNotBringTheLockBack(t *testing.T) {
	overdue := claimAnswer{sent: now() - time.Minute, ValidFor: 15_000, Lease: 15_000}
	r := &renewer{grant: overdue}
	r.ctx, r.end = context.WithCancelCause(context.Background())
	if r.record(renewal{grant: claimAnswer{sent: now(), ValidFor: 15_000, Lease: 15_000}}) || r.held() {
		t.Error("the lock came back")
	}
	wantError(t, context.Cause(r.ctx), ErrLost)
}

func TestRenewalsOutlastAHangAndFailures(t *testing.T) {
	var renewals atomic.Int32
	renewed := make(chan struct{})
	s := newSite(t, func(c call) (int, string) {
		if c.FencingToken == 0 {
			return held(7, 4000)
		}
		switch renewals.Add(1) {
		case 1:
			<-c.Context().Done()
		case 2:
			return problem(503, "unavailable")
		case 3:
			return problem(401, "unauthenticated")
		case 5:
			close(renewed)
		}
		return held(7, 4000)
	})
	guard := s.acquire(t)
	select {
	case <-renewed:
	case <-guard.Context().Done():
		t.Fatal(context.Cause(guard.Context()))
	}
}

func TestARenewalThatIsRefusedEndsTheGuard(t *testing.T) {
	for name, refusal := range map[string]func() (int, string){
		"lost":          func() (int, string) { return problem(410, "lost") },
		"revoked":       func() (int, string) { return problem(410, "revoked") },
		"not the owner": func() (int, string) { return problem(403, "not-owner") },
		"has ended":     func() (int, string) { return held(8, 60_000) },
		"has another slot": func() (int, string) {
			return 200, `{"state": "Held", "fencingToken": 7, "slot": 1, "validForMs": 60000, "leaseMs": 60000}`
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			guard := newSite(t, func(c call) (int, string) {
				if c.FencingToken == 0 {
					return 200, `{"state": "Held", "fencingToken": 7, "validForMs": 40000, "leaseMs": 60000}`
				}
				return refusal()
			}).acquire(t)
			cause := awaitEnd(t, guard)
			wantError(t, cause, ErrLost)
			if errors.Is(cause, ErrRevoked) != (name == "revoked") || strings.Contains(cause.Error(), "in time") {
				t.Errorf("the cause is %v", cause)
			}
			wantError(t, guard.Release(), ErrLost)
		})
	}
}

func TestAGuardOutlivesItsWaitAndIsReleasedOnce(t *testing.T) {
	s := newSite(t, func(call) (int, string) { return held(7, 60_000) })
	guard := s.acquire(t)
	if !guard.Held() || guard.ReleaseAfter(90*time.Second) != nil || guard.Release() != nil || guard.Held() {
		t.Error("it was not held, and then released")
	}
	wantError(t, awaitEnd(t, guard), ErrReleased)
	if r := <-s.releases; r.URL.RawQuery != "keepFor=90000ms" || len(s.releases) > 0 {
		t.Errorf("it sent %v, and %d more", r.URL, len(s.releases))
	}
}

func TestACancelledWaitLeavesTheQueue(t *testing.T) {
	ctx, cancel := context.WithCancel(context.Background())
	s := newSite(t, func(c call) (int, string) {
		if c.URL.Query().Has("wait") {
			cancel()
			<-c.Context().Done()
		}
		return 202, `{"state": "Waiting", "holders": [{"name": "ann"}], "leaseMs": 60000}`
	})
	_, err := s.Acquire(ctx, "job")
	wantError(t, err, ErrNotAcquired, context.Canceled)
	if r := <-s.releases; !strings.HasPrefix(r.URL.Path, "/v1/namespaces/team/locks/job/claims/") {
		t.Errorf("it released %v", r.URL)
	}
}

func TestAClaimThatWasDroppedJoinsUnderANewID(t *testing.T) {
	var first atomic.Value
	newSite(t, func(c call) (int, string) {
		first.CompareAndSwap(nil, c.URL.Path)
		if first.Load() == c.URL.Path {
			return problem(410, "lost")
		}
		return held(7, 60_000)
	}).acquire(t)
}

func TestATryWaitsOutAPauseButOnlyOnce(t *testing.T) {
	var calls atomic.Int32
	s := newSite(t, func(call) (int, string) {
		calls.Add(1)
		time.Sleep(50 * time.Millisecond)
		return 202, `{"state": "Waiting", "holders": [], "leaseMs": 60000, "pausedForMs": 100}`
	})
	_, err := s.TryAcquire(context.Background(), "job")
	wantError(t, err, ErrNotAcquired)
	if calls.Load() < 2 || !strings.Contains(err.Error(), "pauses") {
		t.Errorf("after %d calls: %v", calls.Load(), err)
	}
}

func TestAnswersHaveTheirKinds(t *testing.T) {
	for _, answer := range []struct {
		status int
		body   string
		kind   error
	}{
		{429, `{"type": "urn:dlock:full"}`, ErrFull},
		{502, `{"type": "urn:dlock:corrupt"}`, ErrCorrupt},
		{502, `{"type": "urn:dlock:refused"}`, ErrRefused},
		{502, "<h1>Bad Gateway</h1>", ErrUnreachable},
		{307, "", ErrRefused},
		{200, "<h1>Welcome</h1>", ErrRefused},
		{200, `{"state": "Held", "validForMs": 9000, "leaseMs": 9000}`, ErrRefused},
	} {
		s := newSite(t, func(call) (int, string) { return answer.status, answer.body })
		_, err := s.TryAcquire(context.Background(), "job")
		wantError(t, err, answer.kind)
	}
}

func TestEveryProblemOfTheAPIIsKnown(t *testing.T) {
	document, err := os.ReadFile("../../docs/reference/openapi.json")
	if err != nil {
		t.Fatal(err)
	}
	types := strings.Split(string(document), `"urn:dlock:`)[1:]
	for _, rest := range types {
		// Only queue=false, which this client never sends, is answered with "busy".
		if name, _, _ := strings.Cut(rest, `"`); problemKinds["urn:dlock:"+name] == nil && name != "busy" {
			t.Errorf("%s has no kind", name)
		}
	}
	if len(types) < len(problemKinds) {
		t.Errorf("the document names only %d problems", len(types))
	}
}

func TestTheTokenAndTheCAAreFollowed(t *testing.T) {
	s := newSite(t, func(c call) (int, string) {
		if c.Header.Get("Authorization") != "Bearer "+token("second") {
			return problem(401, "unauthenticated")
		}
		return held(7, 60_000)
	})
	_, err := s.TryAcquire(context.Background(), "job")
	wantError(t, err, ErrRefused)
	write(t, s.config.TokenFile, token("second"))
	s.acquire(t)

	// A file that is being rewritten changes nothing.
	ca, _ := os.ReadFile(s.config.CAFile)
	write(t, s.config.TokenFile, "")
	write(t, s.config.CAFile, "")
	s.acquire(t)

	write(t, s.config.CAFile, otherCA(t))
	_, err = s.TryAcquire(context.Background(), "job")
	if !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), "CA file") {
		t.Errorf("with another CA: %v", err)
	}
	write(t, s.config.CAFile, string(ca))
	s.acquire(t)
}

func otherCA(t *testing.T) string {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestServersAreReadAsPeopleTypeThem(t *testing.T) {
	servers, err := parseServers(" HTTPS://a:8443/ , b.svc,\r\n")
	if got := strings.Join(servers, " "); err != nil || got != "https://a:8443 https://b.svc" {
		t.Errorf("%q, %v", got, err)
	}
	for _, typed := range []string{"http://a", "", "https://me:sesame@a", "https://a?x=sesame", "https://", "me:sesame@a:x"} {
		if _, err := parseServers(typed); !errors.Is(err, ErrInvalid) || strings.Contains(err.Error(), "sesame") {
			t.Errorf("%q: %v", typed, err)
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	s := newSite(t, nil)
	for cause, variables := range map[string][4]string{
		"DLOCK_BACKEND":    {"redis://127.0.0.1", s.config.Server, s.config.TokenFile, ""},
		"DLOCK_SERVER":     {"", " ", s.config.TokenFile, ""},
		"DLOCK_TOKEN_FILE": {"", s.config.Server, "", ""},
		"token file":       {"", s.config.Server, s.config.CAFile, ""},
		"CA file":          {"", s.config.Server, s.config.TokenFile, s.config.TokenFile},
	} {
		for i, name := range []string{"BACKEND", "SERVER", "TOKEN_FILE", "CA_FILE"} {
			t.Setenv("DLOCK_"+name, variables[i])
		}
		if _, err := FromEnv(); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("wanted %s, and got %v", cause, err)
		}
	}
}

func TestElectReturnsWhatTheLeaderDidAfterReleasing(t *testing.T) {
	s, failure := newSite(t, func(call) (int, string) { return held(7, 60_000) }), errors.New("failed")
	err := s.Elect(context.Background(), "job", func(context.Context, uint64) error { return failure })
	if err != failure || len(s.releases) != 1 {
		t.Errorf("%v, after %d releases", err, len(s.releases))
	}
}

func TestElectReportsALossDuringShutdown(t *testing.T) {
	s := newSite(t, func(c call) (int, string) {
		if c.FencingToken == 0 {
			return held(7, 600)
		}
		return problem(410, "revoked")
	})
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	err := s.Elect(ctx, "job", func(term context.Context, _ uint64) error {
		stop()
		time.Sleep(time.Second)
		return term.Err()
	})
	wantError(t, err, ErrLost)
	if errors.Is(err, context.Canceled) {
		t.Errorf("%v passes for a clean shutdown", err)
	}
}
