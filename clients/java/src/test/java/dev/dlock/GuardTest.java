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
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

class GuardTest {
    private final Client client = Client.connect(REDIS);
    private final String name = unique();
    private final LockRequest request = client.lock(name).lease(LONG_LEASE);

    @AfterEach
    void close() {
        client.close();
    }

    @Test
    void aLossIsPolledCalledBackAndThrownAtClose() throws Exception {
        var proxy = new Proxy();
        try (Client cutOff = Client.connect(proxy.url())) {
            Guard guard = cutOff.lock(name).lease(Duration.ofSeconds(3)).acquire();
            var loss = new CompletableFuture<LockLostException>();
            guard.onLost(loss::complete);
            guard.ensureHeld();
            proxy.cut();

            try (Guard successor = request.acquire()) {
                assertFalse(guard.isHeld());
                assertTrue(successor.token() > guard.token());
            }
            assertTrue(loss.get().getMessage().contains("not renewed in time"));
            var late = new CompletableFuture<LockLostException>();
            guard.onLost(late::complete);
            assertEquals(loss.get().getMessage(), late.get().getMessage());

            var thrown = assertThrows(LockLostException.class, () -> {
                try (guard) {
                    guard.ensureHeld();
                }
            });
            assertInstanceOf(LockLostException.class, thrown.getSuppressed()[0]);
            guard.close();
        }
    }

    @Test
    void aCallbackMayBlockCloseItsGuardAndTakeTheLockAgain() throws Exception {
        Guard guard = request.holder("first").lease(Duration.ofSeconds(3)).acquire();
        var next = new CompletableFuture<Guard>();
        guard.onLost(cause -> next.completeAsync(() -> {
            assertInstanceOf(LockRevokedException.class, cause);
            assertThrows(LockRevokedException.class, guard::close);
            return request.acquireUninterruptibly(Native.UNSET);
        }, Runnable::run));
        Support.dlock("revoke", "--backend", REDIS, "--holder", "first", name);
        try (Guard again = next.get()) {
            assertTrue(again.token() > guard.token());
        }
    }

    @Test
    void aReleaseIsNotALoss() throws Exception {
        var calls = new AtomicInteger();
        for (int round = 0; round < 50; round++) {
            try (Guard guard = request.acquire()) {
                guard.onLost(cause -> calls.incrementAndGet());
            }
        }
        assertEquals(0, calls.get());
    }

    @Test
    void anInterruptedOrTimedOutWaitLeavesNoClaim() throws Exception {
        Guard holder = request.holder("first").acquire();
        var waiter = spawn(request::acquire);
        eventually(() -> waiters(name) == 1);
        waiter.thread.interrupt();
        assertInstanceOf(InterruptedException.class, waiter.failure());
        assertEquals(0, waiters(name));

        assertFails(NotAcquiredException.class, "held by first", () -> request.acquire(Duration.ofMillis(200)));
        assertTrue(request.tryAcquire().isEmpty());
        assertEquals(0, waiters(name));
        holder.close();
    }

    @Test
    void anInterruptThatRacesWithTheGrantLeaksNoLock() throws Exception {
        for (int round = 0; round < 200; round++) {
            var waiter = spawn(() -> {
                try {
                    request.acquire().close();
                } catch (InterruptedException interrupted) {
                    assertFalse(Thread.currentThread().isInterrupted());
                }
                return null;
            });
            LockSupport.parkNanos(round * 10_000L);
            waiter.thread.interrupt();
            waiter.get();
            request.acquire(Duration.ofSeconds(10)).close();
        }
    }

    @Test
    void anInterruptedThreadStillReleasesAndKeepsItsFlag() throws Exception {
        Guard guard = request.acquire();
        Thread.currentThread().interrupt();
        guard.close();
        request.tryAcquire().orElseThrow().close();
        assertThrows(InterruptedException.class, request::acquire);
        assertFalse(Thread.interrupted());
    }

    @Test
    void aHigherPriorityGoesFirst() throws Exception {
        Guard holder = request.acquire();
        var early = spawn(request::acquire);
        eventually(() -> waiters(name) == 1);
        var urgent = spawn(request.priority(5)::acquire);
        eventually(() -> waiters(name) == 2);
        holder.close();
        urgent.get().close();
        early.get().close();
        assertTrue(urgent.get().token() < early.get().token());
    }

    @Test
    void releaseAfterLeavesTheLockTaken() throws Exception {
        Guard guard = request.acquire();
        guard.releaseAfter(Duration.ofMinutes(1));
        guard.close();
        assertFalse(guard.isHeld());
        assertTrue(request.tryAcquire().isEmpty());
    }
}
