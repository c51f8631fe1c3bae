package dev.dlock;

import static dev.dlock.Support.LONG_LEASE;
import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.assertFails;
import static dev.dlock.Support.eventually;
import static dev.dlock.Support.spawn;
import static dev.dlock.Support.unique;
import static dev.dlock.Support.waiters;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** Taking several locks together. */
class SeveralTest {
    private final Client client = Client.connect(REDIS);
    private final String name = unique();
    private final LockRequest request = client.lock(name).lease(LONG_LEASE);

    @AfterEach
    void close() {
        client.close();
    }

    private LockRequest tags(int count) {
        return IntStream.range(0, count).mapToObj(tag -> request.tag("" + tag)).reduce(LockRequest::and).orElseThrow();
    }

    @Test
    void requestsNestAndTheirTokensOutliveTheGuard() throws Exception {
        Guard guard = request.and(tags(31)).and(request).acquire();
        assertTrue(request.tag("30").tryAcquire().isEmpty());
        guard.close();
        assertEquals(33, guard.tokens().size());
        assertEquals(guard.token(), guard.tokens().get(0));
        assertEquals(guard.token(), guard.tokens().get(32));
        try (Guard next = request.tag("30").acquire(Duration.ZERO)) {
            assertTrue(next.token() > guard.tokens().get(31));
        }
    }

    @Test
    void anInterruptReleasesWhatWasTaken() throws Exception {
        LockRequest last = client.lock(name + "-last");
        try (Guard blocker = last.acquire()) {
            var waiter = spawn(last.and(request)::acquire);
            eventually(() -> waiters(name + "-last") == 1);
            assertTrue(request.tryAcquire().isEmpty());
            waiter.thread.interrupt();
            assertInstanceOf(InterruptedException.class, waiter.failure());
            request.acquire(LONG_LEASE.dividedBy(3)).close();
            blocker.ensureHeld();
        }
    }

    @Test
    void badInputIsNamed() {
        assertFails(InvalidException.class, "at most 32", tags(33)::acquire);
        assertFails(InvalidException.class, "key", request.and(client.lock(""))::acquire);
        assertFails(InvalidException.class, "preempting", request.and(request.tag("a").preemptAfter(Duration.ZERO))::acquire);
        assertFails(InvalidException.class, "asLock", tags(2)::asLock);
        assertThrows(NullPointerException.class, () -> request.and(null));
        try (Client other = Client.connect(REDIS)) {
            assertFails(InvalidException.class, "one client", () -> request.and(other.lock("other")));
        }
    }
}
