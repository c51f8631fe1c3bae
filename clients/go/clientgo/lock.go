// Package clientgo lets client-go's leader election, and so controller-runtime's, use a dlock lock
// in place of a Lease.
package clientgo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"dlock.invalid/dlock"
)

// timeToLog is how long the default OnLost may delay the exit.
const timeToLog = 20 * time.Millisecond

// Config describes one candidate.
type Config struct {
	// Name is the name of the DistributedLock.
	Name string
	// Identity is the name that others see. By default it is the host's. It need not be unique.
	Identity string
	// Options may set a tag or a priority.
	Options []dlock.Option
	// OnLost is called when the lock cannot be kept, and must stop the leader's work within a
	// twelfth of the lease. By default it logs the cause and ends the process with status 1.
	//
	// An elector cannot be told to stop through its lock: after a failed renewal it leads on until
	// its own RenewDeadline, by when another may have been granted the lock.
	OnLost func(cause error)
}

// A Lock is a [resourcelock.Interface] for one elector. dlock decides who leads and renews the
// lock, so the elector's LeaseDuration, RenewDeadline and RetryPeriod have no bearing on safety.
type Lock struct {
	client *dlock.Client
	config Config

	mutex sync.Mutex
	// guard is set from the grant until the elector stops leading, even if the lock is lost before
	// that. So an elector cannot pass from one grant to another without noticing.
	guard  *dlock.Guard
	record resourcelock.LeaderElectionRecord
}

var _ resourcelock.Interface = (*Lock)(nil)

// New makes a lock. The elector joins the queue when it runs.
func New(client *dlock.Client, config Config) (*Lock, error) {
	if config.Name == "" {
		return nil, fmt.Errorf("%w: Config.Name must name a DistributedLock", dlock.ErrInvalid)
	}
	if config.Identity == "" {
		host, err := os.Hostname()
		if err != nil {
			return nil, fmt.Errorf("set Config.Identity, since the host's name is unknown: %w", err)
		}
		config.Identity = host
	}
	if config.OnLost == nil {
		config.OnLost = func(cause error) {
			// The log may be blocked, as by a full pipe, and the leader must stop all the same.
			time.AfterFunc(timeToLog, func() { os.Exit(1) })
			log.Fatalf("no longer the leader of %s: %v", config.Name, cause)
		}
	}
	return &Lock{client: client, config: config}, nil
}

// Token gives the fencing token, and whether this candidate leads at this instant.
func (l *Lock) Token() (token uint64, leads bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.checkHeld() != nil {
		return 0, false
	}
	return l.guard.Token(), true
}

// Get gives the leader its own record. It tells any other candidate that there is none, so that the
// elector calls Create, and never judges for itself whether a leader has expired.
func (l *Lock) Get(context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.guard == nil {
		return nil, nil, apierrors.NewNotFound(schema.GroupResource{Group: "dlock.dev", Resource: "claims"}, l.config.Name)
	}
	if err := l.checkHeld(); err != nil {
		return nil, nil, err
	}
	record := l.record
	raw, err := json.Marshal(record)
	return &record, raw, err
}

// Create waits in the lock's queue until the grant, or until ctx ends.
func (l *Lock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	options := append([]dlock.Option{dlock.Holder(l.config.Identity)}, l.config.Options...)
	guard, err := l.client.Acquire(ctx, l.config.Name, options...)
	if err != nil {
		return err
	}
	context.AfterFunc(guard.Context(), func() {
		if cause := context.Cause(guard.Context()); !errors.Is(cause, dlock.ErrReleased) {
			l.config.OnLost(cause)
		}
	})
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.guard, l.record = guard, record
	return nil
}

// Update confirms that the lock is still held. A record with no holder, which an elector with
// ReleaseOnCancel writes last, releases it.
func (l *Lock) Update(_ context.Context, record resourcelock.LeaderElectionRecord) error {
	l.mutex.Lock()
	guard, err := l.guard, l.checkHeld()
	if err == nil {
		l.record = record
	}
	l.mutex.Unlock()
	if err == nil && record.HolderIdentity == "" {
		return guard.Release()
	}
	return err
}

// RecordEvent learns when the elector has stopped. Without ReleaseOnCancel, the work may then count
// on the elector's LeaseDuration to finish in, so the lock is released only after that.
func (l *Lock) RecordEvent(event string) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if guard := l.guard; guard != nil && event == "stopped leading" {
		l.guard = nil
		// The record rounds the duration down to seconds.
		time.AfterFunc(time.Duration(l.record.LeaseDurationSeconds+1)*time.Second, func() { _ = guard.Release() })
	}
}

// Identity is the candidate's name.
func (l *Lock) Identity() string {
	return l.config.Identity
}

// Describe names the lock in the elector's log.
func (l *Lock) Describe() string {
	return "dlock/" + l.config.Name
}

// checkHeld says why this candidate does not lead. The caller holds the mutex.
func (l *Lock) checkHeld() error {
	if l.guard == nil {
		return dlock.ErrNotAcquired
	}
	if !l.guard.Held() {
		return context.Cause(l.guard.Context())
	}
	return nil
}
