package dlock

import (
	"context"
	"errors"
)

// Elect waits for the lock, and calls lead with its fencing token. The context that lead gets ends
// when ctx does, or before the lock is lost. The lock is renewed until lead returns, and is then
// released, so a successor starts at once and never before that.
//
// If the lock was lost, Elect joins the queue again once lead has returned, and calls it anew.
// Otherwise it returns what lead returned. If ctx has ended and the lock was lost too, it returns
// the cause of the loss. While it waits, it fails as [Client.Acquire] does.
func (c *Client) Elect(ctx context.Context, name string, lead func(ctx context.Context, token uint64) error, options ...Option) error {
	for {
		guard, err := c.Acquire(ctx, name, options...)
		if err != nil {
			return err
		}
		wasLost, err := leadOnce(ctx, guard, lead)
		if !wasLost {
			return err
		}
		if ctx.Err() != nil {
			// Callers take context.Canceled for a clean shutdown, so it must not hide the loss.
			if errors.Is(err, ctx.Err()) {
				err = nil
			}
			return errors.Join(context.Cause(guard.Context()), err)
		}
	}
}

func leadOnce(ctx context.Context, guard *Guard, lead func(context.Context, uint64) error) (wasLost bool, err error) {
	// A release that fails only delays the successor until the lease is over.
	defer guard.Release()
	// As a child of the guard's context, the term has ended by the time that the guard reports a loss.
	term, end := context.WithCancelCause(guard.Context())
	defer end(nil)
	defer context.AfterFunc(ctx, func() { end(context.Cause(ctx)) })()
	err = lead(term, guard.Token())
	return !guard.Held(), err
}
