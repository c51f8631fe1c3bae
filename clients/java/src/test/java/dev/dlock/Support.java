package dev.dlock;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.regex.Pattern;
import org.junit.jupiter.api.function.Executable;

final class Support {
    static final Path REPOSITORY = Path.of(System.getProperty("repository"));
    static final String REDIS = env("REDIS_URL");
    /** Longer than any test waits, so that a forgotten claim cannot pass by expiring. */
    static final Duration LONG_LEASE = Duration.ofSeconds(30);

    /** Work on a thread of its own. */
    static final class Task<T> extends FutureTask<T> {
        final Thread thread = Call.daemon("test", this);

        private Task(Callable<T> work) {
            super(work);
        }

        Throwable failure() {
            return assertThrows(ExecutionException.class, this::get).getCause();
        }
    }

    private Support() {}

    static String env(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set: use scripts/with-services");
    }

    static String unique() {
        return "java-" + UUID.randomUUID();
    }

    static <T> Task<T> spawn(Callable<T> work) {
        var task = new Task<>(work);
        task.thread.start();
        return task;
    }

    static void eventually(Callable<Boolean> condition) throws Exception {
        while (!condition.call()) {
            Thread.sleep(20);
        }
    }

    static void assertFails(Class<? extends Throwable> type, String text, Executable action) {
        String message = assertThrows(type, action).getMessage();
        assertTrue(message.contains(text), message);
    }

    /** Runs a program that must succeed, and returns all that it printed. */
    static String run(ProcessBuilder command) throws IOException, InterruptedException {
        Process process = command.redirectErrorStream(true).start();
        String output = new String(process.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
        assertEquals(0, process.waitFor(), output);
        return output;
    }

    /** Runs the {@code dlock} command. */
    static String dlock(String... arguments) throws IOException, InterruptedException {
        Path target = Path.of(System.getenv().getOrDefault("CARGO_TARGET_DIR", REPOSITORY + "/target"));
        var command = new ProcessBuilder(arguments);
        command.command().add(0, target.resolve("debug/dlock").toString());
        return run(command);
    }

    /** How many claims wait for this lock on {@link #REDIS}. */
    static int waiters(String name) throws IOException, InterruptedException {
        String status = dlock("status", "--backend", REDIS, "-o", "json", name);
        var waiters = Pattern.compile("\"waiters\": (\\d+)").matcher(status);
        assertTrue(waiters.find(), status);
        return Integer.parseInt(waiters.group(1));
    }
}
