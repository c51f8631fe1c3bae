package dev.dlock;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Consumer;
import java.util.function.LongConsumer;

/** A call that runs in the Rust library, and the wait for its answer. */
final class Call {
    private record Answer(long result, Failure failure) {}

    private static final long RETRY_NANOS = 10_000_000;
    private static final AtomicLong NUMBERS = new AtomicLong();
    private static final Map<Long, Call> UNANSWERED = new ConcurrentHashMap<>();

    static {
        // This loads the library, so that a failure to load it is thrown to the first caller.
        Native.interrupt(0);
        daemon("dlock-answers", Call::deliverAnswers).start();
    }

    final long number = NUMBERS.incrementAndGet();
    private final CompletableFuture<Answer> answer = new CompletableFuture<>();

    private Call() {}

    /** Starts a call: {@code method} passes the number that it is given to a native method. */
    static Call start(LongConsumer method) {
        var call = new Call();
        UNANSWERED.put(call.number, call);
        try {
            method.accept(call.number);
        } catch (RuntimeException | Error error) {
            UNANSWERED.remove(call.number);
            throw error;
        }
        return call;
    }

    /** A thread that does not keep the JVM from exiting. */
    static Thread daemon(String name, Runnable work) {
        var thread = new Thread(null, work, name, 0, false);
        thread.setDaemon(true);
        return thread;
    }

    /** Waits for the result. An interrupt is left for the caller to find. */
    long await() {
        Answer answered = answer.join();
        if (answered.failure != null) {
            throw answered.failure.toException();
        }
        return answered.result;
    }

    /** Waits for the result, or ends the call if the thread is interrupted first. */
    long awaitInterruptibly() throws InterruptedException {
        try {
            answer.get();
        } catch (InterruptedException interrupt) {
            Native.interrupt(number);
            Failure failure = answer.join().failure;
            if (failure != null && failure.isInterrupt()) {
                throw interrupt;
            }
            // The call had ended already. It may have taken the lock, so its answer must be used.
            Thread.currentThread().interrupt();
        } catch (ExecutionException impossible) {
            throw new AssertionError(impossible);
        }
        return await();
    }

    /** {@code action} must not block, since all other answers wait for it. */
    void onFailure(Consumer<Failure> action) {
        answer.thenAccept(answered -> {
            if (answered.failure != null) {
                action.accept(answered.failure);
            }
        });
    }

    private static void deliverAnswers() {
        var numbers = new long[2];
        while (true) {
            try {
                Failure failure = Failure.decode(Native.firstAnswer(numbers));
                Call call = UNANSWERED.get(numbers[0]);
                if (call != null) {
                    call.answer.complete(new Answer(numbers[1], failure));
                    UNANSWERED.remove(numbers[0]);
                }
                Native.removeFirstAnswer();
            } catch (OutOfMemoryError heapIsFull) {
                // The answer stays first. If a grant were lost, its lock would be renewed for ever.
                LockSupport.parkNanos(RETRY_NANOS);
            }
        }
    }
}
