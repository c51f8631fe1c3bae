package dev.dlock;

import static dev.dlock.Support.LONG_LEASE;
import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.assertFails;
import static dev.dlock.Support.eventually;
import static dev.dlock.Support.spawn;
import static dev.dlock.Support.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.NoSuchElementException;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** Splitting shards among members. */
class ShardsTest {
    private final Client client = Client.connect(REDIS);
    private final String name = unique();
    private final LockRequest request = client.lock(name).lease(Duration.ofSeconds(6));

    @AfterEach
    void close() {
        client.close();
    }

    private static Map<Integer, Guard> take(Shards shards, int count) {
        return Stream.generate(shards.iterator()::next).limit(count)
                .collect(Collectors.toMap(guard -> guard.shard().orElseThrow(), guard -> guard));
    }

    @Test
    void aSecondMemberGetsHalfOnceTheFirstHasClosedThem() throws Exception {
        try (Shards first = request.shards(4)) {
            var guards = take(first, 4);
            assertEquals(Set.of(0, 1, 2, 3), guards.keySet());
            Map<Integer, Guard> moved;
            try (Shards second = request.shards(4)) {
                var taking = spawn(() -> take(second, 2));
                eventually(() -> guards.values().stream().filter(Guard::isHeld).count() == 2);
                assertFalse(taking.isDone());
                guards.values().stream().filter(guard -> !guard.isHeld())
                        .forEach(guard -> assertFails(LockRevokedException.class, "no longer", guard::close));
                moved = taking.get();
                moved.forEach((shard, guard) -> {
                    assertFalse(guards.get(shard).isHeld());
                    assertTrue(guard.token() > guards.get(shard).token());
                    assertEquals(List.of(guard.token()), guard.tokens());
                });
            }
            for (Guard guard : moved.values()) {
                eventually(() -> !guard.isHeld());
                assertThrows(LockRevokedException.class, guard::close);
            }
            assertEquals(moved.keySet(), take(first, 2).keySet());
        }
    }

    @Test
    void anInterruptEndsTheIterationAndLosesNoShard() throws Exception {
        Guard blocker = request.tag("0").acquire();
        assertTrue(blocker.shard().isEmpty());
        try (Shards shards = request.shards(1)) {
            var waiter = spawn(() -> List.of(shards.iterator().hasNext(), Thread.interrupted()));
            eventually(() -> waiter.thread.getState() == Thread.State.WAITING);
            waiter.thread.interrupt();
            assertEquals(List.of(false, true), waiter.get());
            blocker.close();
            try (Guard guard = shards.iterator().next()) {
                assertTrue(guard.token() > blocker.token());
            }
        }
    }

    @Test
    void closingEndsAnIterationOnAnotherThreadAndLeavesTheGroup() throws Exception {
        Shards shards = request.lease(LONG_LEASE).shards(1);
        Guard guard = shards.iterator().next();
        var waiter = spawn(shards.iterator()::hasNext);
        eventually(() -> waiter.thread.getState() == Thread.State.WAITING);
        shards.close();
        assertFalse(waiter.get());
        shards.close();
        assertThrows(NoSuchElementException.class, shards.iterator()::next);
        eventually(() -> !guard.isHeld());
        // The work may still be running, so the shard stays taken until its guard is closed.
        assertTrue(request.tag("0").tryAcquire().isEmpty());
        assertThrows(LockRevokedException.class, guard::close);
        request.and(request.tag("0")).acquire(LONG_LEASE.dividedBy(3)).close();
    }

    @Test
    void closingTheClientClosesItsShards() throws Exception {
        try (Shards shards = request.shards(1)) {
            Guard guard = shards.iterator().next();
            var waiter = spawn(shards.iterator()::hasNext);
            client.close();
            assertInstanceOf(IllegalStateException.class, waiter.failure());
            eventually(() -> !guard.isHeld());
            assertThrows(LockRevokedException.class, guard::close);
        }
    }

    @Test
    void badInputIsNamedAndEndsTheIteration() {
        for (int count : new int[] {-1, 0, 5000}) {
            assertRefused("shards must be from 1", request.shards(count));
        }
        Stream.of(request.tag("a"), request.shared(), request.permits(2), request.and(request),
                        request.preemptAfter(LONG_LEASE))
                .forEach(bad -> assertRefused("shards cannot go with", bad.shards(4)));
    }

    private static void assertRefused(String text, Shards shards) {
        try (shards) {
            assertFails(InvalidException.class, text, shards.iterator()::hasNext);
            assertFalse(shards.iterator().hasNext());
        }
    }
}
