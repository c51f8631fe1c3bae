package dev.dlock;

import java.util.Iterator;
import java.util.NoSuchElementException;

/**
 * Yields a guard for each shard that this program is given. When a shard must move, its guard is
 * lost: stop the work and close the guard.
 *
 * <p>An iterator's {@code hasNext} waits for the next shard, through outages too. It returns false once
 * this is closed, or when the thread is interrupted, whose interrupt stays set. It throws any other
 * failure, such as a bad count, and no shards come after that. Each guard goes to only one iterator.
 */
public final class Shards implements Iterable<Guard>, AutoCloseable {
    private final LockRequest request;
    private final Call membership;

    Shards(LockRequest request, Call membership) {
        this.request = request;
        this.membership = membership;
    }

    @Override
    public Iterator<Guard> iterator() {
        return new Iterator<>() {
            private Guard next;

            @Override
            public boolean hasNext() {
                if (next == null) {
                    next = take();
                }
                return next != null;
            }

            @Override
            public Guard next() {
                if (!hasNext()) {
                    throw new NoSuchElementException("there are no more shards");
                }
                Guard guard = next;
                next = null;
                return guard;
            }
        };
    }

    /**
     * Leaves the group, which loses every guard. Each shard moves when its guard is closed, or else
     * within a lease. Any thread may call this, and closing again does nothing.
     */
    @Override
    public void close() {
        Native.interrupt(membership.number);
        membership.await();
    }

    /** Returns null at the end of the iteration. */
    private Guard take() {
        if (Thread.currentThread().isInterrupted()) {
            return null;
        }
        Call call = Call.start(number -> Native.nextShard(number, request.client.number, membership.number));
        try {
            long token = call.awaitInterruptibly();
            return token == 0 ? null : new Guard(call.number, token, request);
        } catch (InterruptedException interrupt) {
            Thread.currentThread().interrupt();
            return null;
        } catch (Error error) {
            throw Guard.abandon(call, error);
        }
    }

    @Override
    public String toString() {
        return "Shards[" + request + "]";
    }
}
