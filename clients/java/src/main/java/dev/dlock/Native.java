package dev.dlock;

/**
 * The Rust library. A method that takes a {@code call} returns at once, and is answered through
 * {@link #firstAnswer}. A client or guard is named by the number of the call that made it.
 */
final class Native {
    /** Stands for a duration that is not set. */
    static final long UNSET = -1;

    static {
        NativeLibrary.load();
    }

    private Native() {}

    /**
     * Blocks until a call ends, and stores its number and then its result in {@code numbers}.
     * Returns its {@link Failure}, or null.
     */
    static native String firstAnswer(long[] numbers);

    /** Until this is called, {@link #firstAnswer} gives the same answer again. */
    static native void removeFirstAnswer();

    /** In {@code settings}, each name is followed by its values. */
    static native void connect(long call, String url, String[] settings);

    static native void connectToOperator(long call, String server, String tokenFile, String caFile);

    static native void fromEnv(long call);

    static native void close(long call, long client);

    /**
     * Each of {@code locks} is a lock's name, and then the name and value of each of its settings.
     * The call's result is the fencing token.
     */
    static native void acquire(long call, long client, String[][] locks, long timeoutNanos);

    /** The call names a stream of shards, and lasts until it is interrupted or the client is closed. */
    static native void joinShards(long call, long client, String[][] locks, int count);

    /** Like {@link #acquire}, but the call's result is 0 once the stream has ended. */
    static native void nextShard(long call, long client, long stream);

    /** Returns the guard's slot, its shard or else -1, and then the token of each distinct lock. */
    static native long[] grant(long guard);

    /** Ends a call that waits for locks or shards, unless it has ended. It is answered either way. */
    static native void interrupt(long call);

    /** Returns the {@link Failure} that makes it unsafe to work at this instant, or null. */
    static native String loss(long guard);

    /** The call fails once the lock is lost or released. */
    static native void awaitLoss(long call, long guard);

    static native void release(long call, long guard, long keepNanos);

    /** Releases in the background. */
    static native void discard(long guard);
}
