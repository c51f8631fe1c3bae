package dlock

import (
	"syscall"
	"time"
	"unsafe"
)

const clockBoottime = 7

// now is the time since boot. Go's own monotonic clock stops while Linux is suspended, and a lease
// does not.
func now() time.Duration {
	var t syscall.Timespec
	_, _, errno := syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, clockBoottime, uintptr(unsafe.Pointer(&t)), 0)
	if errno != 0 {
		panic("dlock: cannot read CLOCK_BOOTTIME: " + errno.Error())
	}
	return time.Duration(t.Nano())
}
