// Package dlock takes locks and elects leaders through the dlock operator's claim API.
//
// A lock's name is that of a DistributedLock in the namespace of the client's ServiceAccount token.
// The DistributedLock sets the backend, the lease and the number of permits.
package dlock

import (
	"os"
	"strings"
)

// Config says how to reach the operator.
type Config struct {
	// Server is the operator's URL, or several URLs with commas between them.
	Server string
	// TokenFile holds a ServiceAccount token for the audience "dlock".
	TokenFile string
	// CAFile, if set, holds the certificates to trust in place of the system's.
	CAFile string
}

// A Client takes locks. It is safe for concurrent use, so a program needs only one.
type Client struct {
	routes *routes
}

// New makes a client, which connects when it is first used. The client follows changes to the token
// and CA files.
func New(config Config) (*Client, error) {
	routes, err := newRoutes(config)
	if err != nil {
		return nil, err
	}
	return &Client{routes}, nil
}

// FromEnv makes a client from DLOCK_SERVER, DLOCK_TOKEN_FILE and DLOCK_CA_FILE, which the webhook
// sets in a pod with the label dlock.dev/inject: client.
func FromEnv() (*Client, error) {
	variable := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	config := Config{variable("DLOCK_SERVER"), variable("DLOCK_TOKEN_FILE"), variable("DLOCK_CA_FILE")}
	switch {
	case variable("DLOCK_BACKEND") != "":
		// The other clients prefer DLOCK_BACKEND, so they would take different locks from this one.
		return nil, errorf(ErrInvalid, "the Go client only goes through the operator: unset DLOCK_BACKEND, and set DLOCK_SERVER")
	case config.Server == "":
		return nil, errorf(ErrInvalid, "set DLOCK_SERVER to the operator's URL")
	case config.TokenFile == "":
		return nil, errorf(ErrInvalid, "DLOCK_SERVER needs DLOCK_TOKEN_FILE")
	}
	return New(config)
}

// An Option changes what a claim asks for.
type Option func(*description)

// A description is what a caller asks for: one claim, and those to make together with it.
type description struct {
	claim
	others []claim
}

// describe gives a claim for each lock that is named, in that order.
func describe(name string, options []Option) []claim {
	d := description{claim: claim{lock: name, lease: assumedLease}}
	for _, option := range options {
		option(&d)
	}
	return append([]claim{d.claim}, d.others...)
}

// Tag picks one of any number of independent locks under the name.
func Tag(tag string) Option {
	return func(d *description) { d.tag = &tag }
}

// Shared asks to hold the lock together with other shared holders.
func Shared() Option {
	return func(d *description) { d.request.Mode = "Shared" }
}

// Holder sets the name that others see. By default it is the pod's, or else the ServiceAccount's.
func Holder(name string) Option {
	return func(d *description) { d.request.Holder = name }
}

// Priority puts the claim ahead of waiters with a lower priority. The default is 0.
func Priority(priority int32) Option {
	return func(d *description) { d.request.Priority = priority }
}

// And also takes the lock name, with options of its own. The guard holds all of the locks or none,
// and is lost when any one is. Callers cannot deadlock, in whatever order they name the locks. At
// most 32 can be taken together, and a lock that is named twice is taken once.
func And(name string, options ...Option) Option {
	return func(d *description) { d.others = append(d.others, describe(name, options)...) }
}
