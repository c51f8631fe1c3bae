package dev.dlock;

import static dev.dlock.Support.LONG_LEASE;
import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.assertFails;
import static dev.dlock.Support.eventually;
import static dev.dlock.Support.spawn;
import static dev.dlock.Support.unique;
import static dev.dlock.Support.waiters;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.concurrent.CyclicBarrier;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Each mistake ends in an exception or does nothing, and the JVM goes on. */
class MisuseTest {
    private final Client client = Client.connect(REDIS);
    private final String name = unique();
    private final LockRequest request = client.lock(name).lease(LONG_LEASE);

    @AfterEach
    void close() {
        client.close();
    }

    @Test
    void closingTwiceDoesNothingAndLaterUseIsRefused() throws Exception {
        Guard guard = request.acquire();
        guard.close();
        try (Guard next = request.acquire()) {
            guard.close();
            assertTrue(request.tryAcquire().isEmpty());
            assertTrue(next.token() > guard.token());
        }
        assertFalse(guard.isHeld());
        assertFails(IllegalStateException.class, "guard is closed", guard::ensureHeld);
        assertFails(IllegalStateException.class, "guard is closed", () -> guard.onLost(cause -> {}));
        client.close();
        client.close();
        assertFails(IllegalStateException.class, "client is closed", request::acquire);
        assertFails(IllegalStateException.class, "client is closed", request.asLock()::lock);
    }

    @Test
    void closingAClientEndsItsWaitsButNotItsGuards() throws Exception {
        Guard guard = request.lease(Duration.ofSeconds(3)).acquire();
        var waiter = spawn(() -> {
            request.asLock().lock();
            return null;
        });
        eventually(() -> waiters(name) == 1);
        client.close();
        assertEquals(0, waiters(name));
        assertInstanceOf(IllegalStateException.class, waiter.failure());
        try (Client other = Client.connect(REDIS)) {
            assertThrows(NotAcquiredException.class, () -> other.lock(name).acquire(Duration.ofSeconds(4)));
            guard.close();
            other.lock(name).tryAcquire().orElseThrow().close();
        }
    }

    @Test
    void threadsRaceToUseAndCloseOneGuardAndOneClient() throws Exception {
        for (int round = 0; round < 50; round++) {
            Client racing = Client.connect(REDIS);
            LockRequest same = racing.lock(name).lease(LONG_LEASE);
            Guard guard = same.acquire();
            var start = new CyclicBarrier(8);
            var racers = Stream.<AutoCloseable>of(guard, guard, racing, racing, guard::ensureHeld,
                    () -> guard.onLost(cause -> {}), () -> same.acquire().close(), () -> same.acquire().close());
            var threads = racers.map(action -> spawn(() -> {
                start.await();
                try {
                    action.close();
                } catch (IllegalStateException closed) {
                    assertTrue(closed.getMessage().endsWith("is closed"));
                }
                return null;
            })).toList();
            for (var thread : threads) {
                thread.get();
            }
            request.acquire(Duration.ofSeconds(10)).close();
        }
    }

    @Test
    void nullIsRefused() {
        List<Executable> calls = List.of(() -> Client.connect(null), () -> client.lock(null),
                () -> request.tag(null), () -> request.holder(null), () -> request.lease(null),
                () -> request.acquire(null), () -> request.asLock().tryLock(1, null),
                () -> Client.builder(REDIS).clientCertificate("chain", null),
                () -> Client.builder(REDIS).compatibility(null), () -> Client.connectToOperator("", null, null));
        calls.forEach(call -> assertThrows(NullPointerException.class, call));
    }

    @Test
    void badValuesAreNamed() {
        assertFails(InvalidException.class, "key", client.lock("")::acquire);
        assertFails(InvalidException.class, "512", client.lock("x".repeat(1 << 20))::acquire);
        assertFails(InvalidException.class, "key", client.lock("a\0b")::acquire);
        assertFails(InvalidException.class, "surrogate", () -> client.lock("a\ud83d"));
        assertFails(InvalidException.class, "surrogate", () -> request.tag("\ude00a"));
        assertFails(InvalidException.class, "permits", request.permits(-1)::acquire);
        assertFails(InvalidException.class, "lease", request.lease(Duration.ofSeconds(-1))::acquire);
        assertFails(InvalidException.class, "lease", request.lease(ChronoUnit.FOREVER.getDuration())::acquire);
        assertThrows(InvalidException.class, () -> Client.connect("jdbc:h2:mem:test"));
    }

    @Test
    void extremeTimeoutsWork() throws Exception {
        Guard guard = request.acquire(ChronoUnit.FOREVER.getDuration());
        assertThrows(NotAcquiredException.class, () -> request.acquire(Duration.ofSeconds(Long.MIN_VALUE)));
        guard.close();
    }

    @Test
    void textOutsideAsciiReachesTheBackendAndComesBack() throws Exception {
        try (Guard guard = request.tag("注文 😀").holder("Zoë 😀").acquire()) {
            assertFails(NotAcquiredException.class, "Zoë 😀", () -> request.tag("注文 😀").acquire(Duration.ZERO));
            request.tag("注文 😁").tryAcquire().orElseThrow().close();
            guard.ensureHeld();
        }
    }

    @Test
    void aPanicOrAWrongNativeCallBecomesAnException() throws Exception {
        assertFails(DlockException.class, "panic",
                () -> new Client(call -> Native.connect(call, REDIS, new String[] {"no such setting"})));
        assertThrows(RuntimeException.class, () -> new Client(call -> Native.connect(call, null, null)));
        assertThrows(IllegalStateException.class, () -> Call.start(call -> Native.release(call, -7, 0)).await());
        Native.discard(-7);
        request.acquire().close();
    }
}
