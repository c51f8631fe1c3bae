package dev.dlock;

import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.OptionalInt;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.function.Consumer;

/**
 * A held lock. A native thread renews it until it is closed, even while the collector stops the JVM.
 * Any thread may use or close it. A guard that has lost its lock never regains it.
 *
 * <p>Of several locks, {@link #token} and {@link #slot} are those of the one that was named first.
 */
public final class Guard implements AutoCloseable {
    private static final Executor CALLBACKS =
            Executors.newCachedThreadPool(work -> Call.daemon("dlock-lost", work));

    private final long number;
    private final long token;
    private final int slot;
    private final OptionalInt shard;
    private final long[] distinctTokens;
    private final LockRequest request;
    /** Protects the two fields below. It is never held during a wait or a callback. */
    private final Object state = new Object();
    private boolean closed;
    private Failure loss;
    private volatile boolean discardFailed;

    Guard(long number, long token, LockRequest request) {
        this.number = number;
        this.token = token;
        this.request = request;
        long[] grant = Native.grant(number);
        slot = (int) grant[0];
        shard = grant[1] < 0 ? OptionalInt.empty() : OptionalInt.of((int) grant[1]);
        distinctTokens = Arrays.copyOfRange(grant, 2, grant.length);
    }

    /** Ends a wait whose caller gets no guard, so that its lock is not renewed for ever. */
    static Error abandon(Call call, Error error) {
        Native.interrupt(call.number);
        Native.discard(call.number);
        return error;
    }

    /** The fencing token. Send it with each write, so that the resource can refuse a lower one. */
    public long token() {
        return token;
    }

    /** One fencing token for each lock, in the order in which {@link LockRequest#and} named them. */
    public List<Long> tokens() {
        var names = request.all().map(lock -> Arrays.asList(lock.name, lock.tag)).toList();
        var distinct = names.stream().distinct().toList();
        return names.stream().map(name -> distinctTokens[distinct.indexOf(name)]).toList();
    }

    /**
     * A number from 0 to one less than the lock's permits, which no other holder has. It is always 0
     * on a lock with one permit.
     */
    public int slot() {
        return slot;
    }

    /** The shard's number, for a guard from {@link Shards}. */
    public OptionalInt shard() {
        return shard;
    }

    /** Whether it is safe to work at this instant. This asks no server, so it is cheap. */
    public boolean isHeld() {
        synchronized (state) {
            return !closed && loss() == null;
        }
    }

    /**
     * Returns if it is safe to work at this instant.
     *
     * @throws LockLostException if the lock is lost
     * @throws IllegalStateException if the guard is closed
     */
    public void ensureHeld() {
        synchronized (state) {
            ensureOpen();
            if (loss() != null) {
                throw loss.toLoss();
            }
        }
    }

    /**
     * Calls {@code callback} once, on a thread of its own, when the lock is lost or if it is lost
     * already. If renewals fail, the work then has a twelfth of a lease to stop. A callback that has
     * not been started when the guard is closed is never called.
     *
     * @throws IllegalStateException if the guard is closed
     */
    public void onLost(Consumer<? super LockLostException> callback) {
        Objects.requireNonNull(callback, "callback");
        synchronized (state) {
            ensureOpen();
        }
        Call.start(call -> Native.awaitLoss(call, number)).onFailure(cause -> {
            synchronized (state) {
                if (!closed) {
                    CALLBACKS.execute(() -> callback.accept(cause.toLoss()));
                }
            }
        });
    }

    /**
     * Releases the lock, even if the thread is interrupted. Closing again does nothing.
     *
     * @throws LockLostException if the lock was lost, so that the work may not have been alone
     * @throws UnreachableException if the release got no answer for a lease. The lock was held until
     *     this call, and is left to expire
     */
    @Override
    public void close() {
        release(Native.UNSET);
    }

    /** Closes the guard, but leaves the lock taken until {@code duration} after its grant. */
    public void releaseAfter(Duration duration) {
        release(Arguments.nanos("duration", duration));
    }

    private void release(long keepNanos) {
        boolean isRepeated;
        synchronized (state) {
            isRepeated = closed;
            closed = true;
        }
        if (isRepeated) {
            if (discardFailed) {
                Native.discard(number);
            }
            return;
        }
        try {
            synchronized (state) {
                // The backend may be unreachable, and news of the loss must not wait for it.
                if (loss() != null) {
                    throw loss.toLoss();
                }
            }
            Call.start(call -> Native.release(call, number, keepNanos)).await();
        } finally {
            // This needs no heap, so even after an OutOfMemoryError the lock is not renewed for ever.
            // If it overflows the stack, the next close tries again.
            discardFailed = true;
            Native.discard(number);
            discardFailed = false;
        }
    }

    private Failure loss() {
        if (loss == null) {
            loss = Failure.decode(Native.loss(number));
        }
        return loss;
    }

    private void ensureOpen() {
        if (closed) {
            throw new IllegalStateException("the guard is closed");
        }
    }

    @Override
    public String toString() {
        return "Guard[token=" + token + "]";
    }
}
