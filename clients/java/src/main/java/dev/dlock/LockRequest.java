package dev.dlock;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Collectors;
import java.util.stream.Stream;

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
    /** The settings that were given, under the names that the Rust library reads. */
    private final Map<String, String> settings;
    /** The locks to take together with this one. */
    private final List<LockRequest> others;

    LockRequest(Client client, String name) {
        this(client, Arguments.text("name", name), Map.of(), List.of());
    }

    private LockRequest(Client client, String name, Map<String, String> settings, List<LockRequest> others) {
        this.client = client;
        this.name = name;
        this.settings = settings;
        this.others = others;
        tag = settings.get("tag");
        shared = settings.containsKey("shared");
        permits = Integer.parseInt(settings.getOrDefault("permits", "1"));
    }

    /** Picks one of any number of independent locks under this name. */
    public LockRequest tag(String tag) {
        return with("tag", Arguments.text("tag", tag));
    }

    /** Asks to hold the lock together with other shared holders. */
    public LockRequest shared() {
        return with("shared", true);
    }

    /** How many may hold the lock at once. Through the operator, the DistributedLock sets this. */
    public LockRequest permits(int permits) {
        return with("permits", permits);
    }

    /** The name that others see. By default it is the client's. */
    public LockRequest holder(String holder) {
        return with("holder", Arguments.text("holder", holder));
    }

    /** Goes ahead of waiters with a lower priority. The default is 0. */
    public LockRequest priority(int priority) {
        return with("priority", priority);
    }

    /**
     * Once the claim has waited this long, revokes the holders with a lower priority that are in its
     * way. Through the operator, the DistributedLock sets this.
     */
    public LockRequest preemptAfter(Duration wait) {
        return with("preemptAfter", Arguments.nanos("wait", wait));
    }

    /**
     * How long the lock stays taken after its holder stops renewing it. The default is 15 seconds.
     * Through the operator, the DistributedLock sets this.
     */
    public LockRequest lease(Duration lease) {
        return with("lease", Arguments.nanos("lease", lease));
    }

    /**
     * Also takes {@code other}. The guard holds all of the locks or none, and is lost when any one is.
     * Callers cannot deadlock, in whatever order they name the locks. At most 32 can be taken together,
     * and a lock that is named twice is taken once.
     *
     * <p>Each lock keeps its own settings, and later settings on the result change only the first.
     *
     * @throws InvalidException if {@code other} comes from another client
     */
    public LockRequest and(LockRequest other) {
        if (Objects.requireNonNull(other, "other").client != client) {
            throw new InvalidException("locks taken together must come from one client");
        }
        return new LockRequest(client, name, settings, Stream.concat(others.stream(), other.all()).toList());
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

    /**
     * This request as a re-entrant {@link java.util.concurrent.locks.Lock}.
     *
     * @throws InvalidException if the request is for several locks
     */
    public FencedLock asLock() {
        // A thread that held one of the locks would seem to re-enter them all.
        if (!others.isEmpty()) {
            throw new InvalidException("asLock cannot go with and: use acquire for several locks");
        }
        return new FencedLock(this);
    }

    /**
     * Joins the programs that split {@code count} shards of this lock evenly. Every program must give
     * the same count, which is at most 1,000. The request must not have {@code tag}, {@code and},
     * {@code permits}, {@code shared} or {@code preemptAfter}.
     */
    public Shards shards(int count) {
        return new Shards(this, Call.start(call -> Native.joinShards(call, client.number, words(), count)));
    }

    Guard acquireInterruptibly(long timeoutNanos) throws InterruptedException {
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        Call call = start(timeoutNanos);
        try {
            return new Guard(call.number, call.awaitInterruptibly(), this);
        } catch (Error error) {
            throw Guard.abandon(call, error);
        }
    }

    Guard acquireUninterruptibly(long timeoutNanos) {
        Call call = start(timeoutNanos);
        try {
            return new Guard(call.number, call.await(), this);
        } catch (Error error) {
            throw Guard.abandon(call, error);
        }
    }

    /** Each lock that is named, in order. Only the own name and settings of each one count. */
    Stream<LockRequest> all() {
        return Stream.concat(Stream.of(this), others.stream());
    }

    private LockRequest with(String setting, Object value) {
        var changed = new HashMap<>(settings);
        changed.put(setting, value.toString());
        return new LockRequest(client, name, changed, others);
    }

    private Call start(long timeoutNanos) {
        return Call.start(call -> Native.acquire(call, client.number, words(), timeoutNanos));
    }

    private String[][] words() {
        var locks = new String[1 + others.size()][];
        for (int index = 0; index < locks.length; index++) {
            LockRequest lock = index == 0 ? this : others.get(index - 1);
            var words = new ArrayList<>(List.of(lock.name));
            lock.settings.forEach((setting, value) -> words.addAll(List.of(setting, value)));
            locks[index] = words.toArray(new String[0]);
        }
        return locks;
    }

    @Override
    public String toString() {
        return all().map(lock -> lock.tag == null ? lock.name : lock.name + " [" + lock.tag + "]")
                .collect(Collectors.joining(" and "));
    }
}
