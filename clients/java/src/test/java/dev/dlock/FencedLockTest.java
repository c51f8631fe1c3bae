package dev.dlock;

import static dev.dlock.Support.LONG_LEASE;
import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.eventually;
import static dev.dlock.Support.spawn;
import static dev.dlock.Support.unique;
import static dev.dlock.Support.waiters;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.ArrayList;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class FencedLockTest {
    private final Client client = Client.connect(REDIS);
    private final String name = unique();
    private final LockRequest request = client.lock(name).lease(LONG_LEASE);
    private final FencedLock lock = request.asLock();

    @AfterEach
    void close() {
        client.close();
    }

    @Test
    void eachThreadSeesItsOwnSlot() throws Exception {
        FencedLock semaphore = request.permits(2).asLock();
        semaphore.lock();
        int other = spawn(() -> {
            assertThrows(IllegalMonitorStateException.class, semaphore::slot);
            semaphore.lock();
            int slot = semaphore.slot();
            semaphore.unlock();
            return slot;
        }).get();
        assertEquals(1, other);
        assertEquals(0, semaphore.slot());
        semaphore.unlock();
    }

    static Stream<String> backends() {
        var servers = Stream.of("POSTGRES_URL", "MYSQL_URL", "REDIS_URL", "ZOOKEEPER_URL").map(Support::env);
        return Stream.concat(servers, Stream.of("kubernetes"));
    }

    @ParameterizedTest
    @MethodSource("backends")
    void threadsOfTwoClientsTakeTurnsWithRisingTokens(String url) throws Exception {
        var tokens = new ArrayList<Long>();
        try (Client one = Client.connect(url); Client other = Client.connect(url)) {
            var threads = Stream.of(one, one, other, other).map(each -> spawn(() -> {
                FencedLock shared = each.lock(name).asLock();
                for (int round = 0; round < 5; round++) {
                    shared.lock();
                    int before = tokens.size();
                    Thread.sleep(2);
                    assertEquals(before, tokens.size());
                    tokens.add(shared.token());
                    shared.unlock();
                }
                return null;
            })).toList();
            for (var thread : threads) {
                thread.get();
            }
        }
        assertEquals(20, tokens.size());
        assertEquals(tokens.stream().distinct().sorted().toList(), tokens);
    }

    @Test
    void aThreadReentersThroughAnyObjectAndTheLastUnlockReleases() throws Exception {
        lock.lock();
        long token = lock.token();
        FencedLock same = client.lock(name).asLock();
        same.lockInterruptibly();
        assertTrue(same.tryLock());
        assertTrue(request.shared().asLock().tryLock(0, MILLISECONDS));
        for (int holds = 4; holds > 0; holds--) {
            assertEquals(token, same.token());
            assertFalse(spawn(() -> lock.tryLock()).get());
            lock.unlock();
        }
        assertFalse(lock.isHeldByCurrentThread());
        assertThrows(IllegalMonitorStateException.class, lock::unlock);
        assertThrows(IllegalMonitorStateException.class, lock::token);
        request.tryAcquire().orElseThrow().close();
    }

    @Test
    void anotherThreadOrTagDoesNotShareTheHold() throws Exception {
        lock.lock();
        assertInstanceOf(IllegalMonitorStateException.class, spawn(() -> {
            lock.unlock();
            return null;
        }).failure());
        assertFalse(spawn(lock::isHeldByCurrentThread).get());
        assertFalse(request.tag("a").asLock().isHeldByCurrentThread());
        assertTrue(lock.isHeldByCurrentThread());
        lock.unlock();
    }

    @Test
    void aHoldThatOthersShareIsNotReenteredAsExclusive() {
        for (LockRequest weaker : new LockRequest[] {request.shared(), request.permits(2)}) {
            weaker.asLock().lock();
            assertThrows(IllegalStateException.class, lock::lock);
            lock.unlock();
            assertFalse(lock.isHeldByCurrentThread());
        }
    }

    @Test
    void onlyTheInterruptibleWaitsEndAtAnInterrupt() throws Exception {
        lock.lock();
        var patient = spawn(() -> {
            lock.lock();
            lock.unlock();
            return Thread.interrupted();
        });
        var timed = spawn(() -> lock.tryLock(Long.MAX_VALUE, MILLISECONDS));
        var interruptible = spawn(() -> {
            lock.lockInterruptibly();
            return null;
        });
        eventually(() -> waiters(name) == 3);
        Stream.of(patient, timed, interruptible).forEach(task -> task.thread.interrupt());
        assertInstanceOf(InterruptedException.class, timed.failure());
        assertInstanceOf(InterruptedException.class, interruptible.failure());
        assertFalse(spawn(() -> lock.tryLock(100, MILLISECONDS)).get());
        assertFalse(spawn(() -> lock.tryLock(-1, MILLISECONDS)).get());
        assertEquals(1, waiters(name));
        lock.unlock();
        assertTrue(patient.get());
    }

    @Test
    void aLostLockIsNotReenteredAndCanBeTakenAgainAfterUnlock() throws Exception {
        request.holder("first").lease(Duration.ofSeconds(3)).asLock().lock();
        lock.lock();
        var loss = new CompletableFuture<LockLostException>();
        lock.onLost(loss::complete);
        Support.dlock("revoke", "--backend", REDIS, "--holder", "first", name);
        loss.get();
        assertFalse(lock.isHeldByCurrentThread());
        assertThrows(LockRevokedException.class, lock::lock);
        lock.unlock();
        assertThrows(LockRevokedException.class, lock::unlock);
        lock.lock();
        assertTrue(lock.isHeldByCurrentThread());
        lock.unlock();
    }
}
