package dlock

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"
)

const connectTimeout = 5 * time.Second

// A route is one replica, a pool of connections to it, and the files as they were last read.
type route struct {
	server    string
	pool      *http.Transport
	token     string
	namespace string
	ca        []byte
	// turn counts the failures that have changed the route. It selects the replica.
	turn int
}

type routes struct {
	config  Config
	servers []string
	mutex   sync.Mutex
	route   route
}

func newRoutes(config Config) (*routes, error) {
	servers, err := parseServers(config.Server)
	if err != nil {
		return nil, err
	}
	r := &routes{config: config, servers: servers, route: route{server: servers[0], pool: newPool(nil)}}
	if err := r.readToken(); err != nil {
		return nil, err
	}
	if err := r.readCA(); err != nil {
		return nil, err
	}
	return r, nil
}

// current gives the route for the next request.
func (r *routes) current() route {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	// A file that cannot be used is probably being rewritten, so its previous content stays in use.
	_, _ = r.readToken(), r.readCA()
	return r.route
}

// leave moves on to the next replica, over fresh connections. If several requests fail on the same
// route, only the first one changes it.
func (r *routes) leave(failed route) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.route.turn == failed.turn {
		r.route.turn++
		r.route.server = r.servers[r.route.turn%len(r.servers)]
		r.replacePool(r.route.pool.Clone())
	}
}

func (r *routes) replacePool(pool *http.Transport) {
	// Closing a TLS connection writes to it, which may block.
	go r.route.pool.CloseIdleConnections()
	r.route.pool = pool
}

func (r *routes) readToken() error {
	token, err := readFile("token", r.config.TokenFile)
	if err != nil || r.route.token != "" && string(token) == r.route.token {
		return err
	}
	namespace := tokenNamespace(string(token))
	if namespace == "" {
		return errorf(ErrInvalid, "the token file %s must hold one ServiceAccount token", r.config.TokenFile)
	}
	r.route.token, r.route.namespace = string(token), namespace
	return nil
}

func (r *routes) readCA() error {
	if r.config.CAFile == "" {
		return nil
	}
	ca, err := readFile("CA", r.config.CAFile)
	if err != nil || r.route.ca != nil && bytes.Equal(ca, r.route.ca) {
		return err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(ca) {
		return errorf(ErrInvalid, "the CA file %s holds no PEM certificate", r.config.CAFile)
	}
	r.route.ca = ca
	r.replacePool(newPool(roots))
	return nil
}

// newPool ignores the proxy variables: a pod's proxy for the internet cannot reach the operator.
func newPool(roots *x509.CertPool) *http.Transport {
	return &http.Transport{
		DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: connectTimeout,
		MaxIdleConnsPerHost: 64,
		// The operator closes a connection that has been idle for two minutes.
		IdleConnTimeout: 90 * time.Second,
	}
}

func readFile(what, path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, errorf(ErrInvalid, "cannot read the %s file: %w", what, err)
	}
	return bytes.TrimSpace(bytes.TrimPrefix(content, []byte("\ufeff"))), nil
}

// tokenNamespace is empty unless the text has the form of a ServiceAccount token.
func tokenNamespace(token string) string {
	parts := strings.Split(token, ".")
	if len(parts) != 3 || strings.ContainsAny(token, " \t\r\n") {
		return ""
	}
	var payload struct {
		Binding struct{ Namespace string } `json:"kubernetes.io"`
	}
	text, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil || json.Unmarshal(text, &payload) != nil {
		return ""
	}
	return payload.Binding.Namespace
}

// parseServers never repeats what was typed in an error, because that may hold a password.
func parseServers(list string) ([]string, error) {
	var servers []string
	for _, typed := range strings.Split(list, ",") {
		if typed = strings.TrimSpace(typed); typed == "" {
			continue
		}
		if !strings.Contains(typed, "://") {
			typed = "https://" + typed
		}
		server, err := url.Parse(typed)
		switch {
		case err != nil || server.Hostname() == "":
			return nil, errorf(ErrInvalid, "the operator's URL must have the form https://HOST:PORT")
		case server.Scheme != "https":
			return nil, errorf(ErrInvalid, "the operator's URL must start with https://")
		case server.User != nil || strings.ContainsAny(typed, "?#"):
			return nil, errorf(ErrInvalid, "the operator's URL must have no user, password, query or fragment")
		}
		servers = append(servers, strings.TrimRight(server.String(), "/"))
	}
	if len(servers) == 0 {
		return nil, errorf(ErrInvalid, "the operator's URL is empty")
	}
	return servers, nil
}
