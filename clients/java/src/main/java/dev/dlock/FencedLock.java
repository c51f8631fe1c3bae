package dev.dlock;

import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.Condition;
import java.util.concurrent.locks.Lock;
import java.util.function.Consumer;

/**
 * A re-entrant lock that belongs to the thread that took it, and has a fencing token.
 *
 * <p>Each thread waits in the backend's queue, so threads and processes take turns alike. All of a
 * client's {@code FencedLock}s with the same name and tag are one lock: a thread may re-enter or
 * unlock through any of them. Time-outs end as {@link LockRequest} describes.
 *
 * <p>Re-entering a lock that was lost throws {@link LockLostException}, and adds no hold.
 */
public final class FencedLock implements Lock {
    record Owner(Thread thread, String name, String tag) {}

    /** Only its owner's thread uses a hold. */
    static final class Hold {
        private final LockRequest request;
        private final Guard guard;
        private long count = 1;

        private Hold(LockRequest request, Guard guard) {
            this.request = request;
            this.guard = guard;
        }
    }

    private final LockRequest request;

    FencedLock(LockRequest request) {
        this.request = request;
    }

    @Override
    public void lock() {
        if (!reenter()) {
            enter(request.acquireUninterruptibly(Native.UNSET));
        }
    }

    @Override
    public void lockInterruptibly() throws InterruptedException {
        lockInterruptibly(Native.UNSET);
    }

    @Override
    public boolean tryLock() {
        if (reenter()) {
            return true;
        }
        var guard = request.tryAcquire();
        guard.ifPresent(this::enter);
        return guard.isPresent();
    }

    @Override
    public boolean tryLock(long time, TimeUnit unit) throws InterruptedException {
        try {
            lockInterruptibly(Math.max(0, unit.toNanos(time)));
            return true;
        } catch (NotAcquiredException taken) {
            return false;
        }
    }

    /**
     * Gives up one hold. The last one releases the lock, and throws as {@link Guard#close} does.
     *
     * @throws IllegalMonitorStateException if this thread has no hold
     */
    @Override
    public void unlock() {
        Hold hold = hold();
        if (--hold.count == 0) {
            request.client.holds.remove(owner());
            hold.guard.close();
        }
    }

    /**
     * The fencing token of this thread's hold. Re-entering does not change it.
     *
     * @throws IllegalMonitorStateException if this thread has no hold
     */
    public long token() {
        return hold().guard.token();
    }

    /**
     * The {@link Guard#slot} of this thread's hold.
     *
     * @throws IllegalMonitorStateException if this thread has no hold
     */
    public int slot() {
        return hold().guard.slot();
    }

    /** Whether this thread has the lock, and it is safe to work at this instant. */
    public boolean isHeldByCurrentThread() {
        Hold hold = request.client.holds.get(owner());
        return hold != null && hold.guard.isHeld();
    }

    /**
     * Does what {@link Guard#onLost} does, for this thread's hold.
     *
     * @throws IllegalMonitorStateException if this thread has no hold
     */
    public void onLost(Consumer<? super LockLostException> callback) {
        hold().guard.onLost(callback);
    }

    /** Always throws {@link UnsupportedOperationException}. */
    @Override
    public Condition newCondition() {
        throw new UnsupportedOperationException("a FencedLock has no conditions");
    }

    private void lockInterruptibly(long timeoutNanos) throws InterruptedException {
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        if (!reenter()) {
            enter(request.acquireInterruptibly(timeoutNanos));
        }
    }

    private void enter(Guard guard) {
        try {
            request.client.holds.put(owner(), new Hold(request, guard));
        } catch (Error error) {
            guard.close();
            throw error;
        }
    }

    private boolean reenter() {
        Hold hold = request.client.holds.get(owner());
        if (hold == null) {
            return false;
        }
        // Re-entering would promise more exclusion than the hold has, and waiting would deadlock.
        if (hold.request.shared && !request.shared || hold.request.permits > request.permits) {
            throw new IllegalStateException("this thread holds " + request
                    + " in shared mode or with more permits: unlock it first");
        }
        hold.guard.ensureHeld();
        hold.count++;
        return true;
    }

    private Hold hold() {
        Hold hold = request.client.holds.get(owner());
        if (hold == null) {
            throw new IllegalMonitorStateException("this thread does not hold " + request);
        }
        return hold;
    }

    private Owner owner() {
        return new Owner(Thread.currentThread(), request.name, request.tag);
    }

    @Override
    public String toString() {
        return "FencedLock[" + request + "]";
    }
}
