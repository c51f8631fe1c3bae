package dev.dlock;

import java.time.Duration;
import java.util.Optional;

/**
 * Describes a claim. It never changes: each setting returns a new request, and one request can be
 * acquired any number of times.
 *
 * <p>A wait that ends without the lock takes its claim out of the queue. A wait goes on past its
 * time-out, for up to one lease or pause, if the only obstacle is a holder that has stopped renewing
 * or a backend's pause. If the backend does not answer, it throws {@link UnreachableException} about
 * three seconds after its time-out.
 */
public final class LockRequest {
    final Client client;
    final String name;
    final String tag;
    final boolean shared;
    final int permits;
    private final String holder;
    private final int priority;
    private final long leaseNanos;

    LockRequest(Client client, String name) {
        this(client, Arguments.text("name", name), null, false, 1, null, 0, Native.UNSET);
    }

    private LockRequest(Client client, String name, String tag, boolean shared, int permits,
            String holder, int priority, long leaseNanos) {
        this.client = client;
        this.name = name;
        this.tag = tag;
        this.shared = shared;
        this.permits = permits;
        this.holder = holder;
        this.priority = priority;
        this.leaseNanos = leaseNanos;
    }

    /** Picks one of any number of independent locks under this name. */
    public LockRequest tag(String tag) {
        Arguments.text("tag", tag);
        return new LockRequest(client, name, tag, shared, permits, holder, priority, leaseNanos);
    }

    /** Asks to hold the lock together with other shared holders. */
    public LockRequest shared() {
        return new LockRequest(client, name, tag, true, permits, holder, priority, leaseNanos);
    }

    /** How many may hold the lock at once. Through the operator, the DistributedLock sets this. */
    public LockRequest permits(int permits) {
        return new LockRequest(client, name, tag, shared, permits, holder, priority, leaseNanos);
    }

    /** The name that others see. By default it is the client's. */
    public LockRequest holder(String holder) {
        Arguments.text("holder", holder);
        return new LockRequest(client, name, tag, shared, permits, holder, priority, leaseNanos);
    }

    /** Goes ahead of waiters with a lower priority. The default is 0. */
    public LockRequest priority(int priority) {
        return new LockRequest(client, name, tag, shared, permits, holder, priority, leaseNanos);
    }

    /**
     * How long the lock stays taken after its holder stops renewing it. The default is 15 seconds.
     * Through the operator, the DistributedLock sets this.
     */
    public LockRequest lease(Duration lease) {
        long nanos = Arguments.nanos("lease", lease);
        return new LockRequest(client, name, tag, shared, permits, holder, priority, nanos);
    }

    /** Waits for the lock for as long as it takes, through outages too. */
    public Guard acquire() throws InterruptedException {
        return acquireInterruptibly(Native.UNSET);
    }

    /**
     * Waits for the lock until {@code timeout} has passed.
     *
     * @throws NotAcquiredException if the lock is still taken by then
     */
    public Guard acquire(Duration timeout) throws InterruptedException {
        return acquireInterruptibly(Arguments.nanos("timeout", timeout));
    }

    /** Takes the lock if it is free. An interrupt does not end this call. */
    public Optional<Guard> tryAcquire() {
        try {
            return Optional.of(acquireUninterruptibly(0));
        } catch (NotAcquiredException taken) {
            return Optional.empty();
        }
    }

    /** This request as a re-entrant {@link java.util.concurrent.locks.Lock}. */
    public FencedLock asLock() {
        return new FencedLock(this);
    }

    Guard acquireInterruptibly(long timeoutNanos) throws InterruptedException {
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        Call call = start(timeoutNanos);
        try {
            return new Guard(call.number, call.awaitInterruptibly());
        } catch (Error error) {
            throw abandon(call, error);
        }
    }

    Guard acquireUninterruptibly(long timeoutNanos) {
        Call call = start(timeoutNanos);
        try {
            return new Guard(call.number, call.await());
        } catch (Error error) {
            throw abandon(call, error);
        }
    }

    /** Ends a wait whose caller gets no guard, so that its lock is not renewed for ever. */
    private static Error abandon(Call call, Error error) {
        Native.interrupt(call.number);
        Native.discard(call.number);
        return error;
    }

    private Call start(long timeoutNanos) {
        return Call.start(call -> Native.acquire(call, client.number, name, tag, holder, shared,
                priority, permits, leaseNanos, timeoutNanos));
    }

    @Override
    public String toString() {
        return tag == null ? name : name + " [" + tag + "]";
    }
}
