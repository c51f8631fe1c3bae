//go:build !linux

package dlock

import "time"

var started = time.Now()

// now is the time since the program started, by Go's monotonic clock.
func now() time.Duration {
	return time.Since(started)
}
