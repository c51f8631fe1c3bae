package dev.dlock;

import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Loading the native library, and the end of a JVM. */
class JvmTest {
    @TempDir
    Path temporary;

    /** Ends while it holds a lock, watches for its loss, and waits for it on another thread. */
    static final class Program {
        public static void main(String[] arguments) throws Exception {
            Client client;
            try {
                client = Client.connect(arguments[0]);
            } catch (UnsatisfiedLinkError error) {
                System.out.print(error.getMessage());
                return;
            }
            LockRequest request = client.lock(arguments[1]);
            Guard guard = request.acquire();
            guard.onLost(System.out::print);
            Call.daemon("waiter", request.asLock()::lock).start();
            switch (arguments[2]) {
                case "exit" -> System.exit(0);
                case "hook" -> Runtime.getRuntime().addShutdownHook(new Thread(() -> {
                    client.close();
                    guard.close();
                }));
                default -> {}
            }
        }
    }

    private String run(String name, String ending, String... options) throws Exception {
        var command = new ArrayList<>(List.of("java", "-Xcheck:jni", "-Djava.io.tmpdir=" + temporary));
        command.addAll(List.of(options));
        command.addAll(List.of("-cp", System.getProperty("java.class.path"), Program.class.getName(), REDIS, name, ending));
        return Support.run(new ProcessBuilder(command));
    }

    @ParameterizedTest
    @ValueSource(strings = {"return", "exit"})
    void theJvmEndsQuietlyWithOpenGuardsAndLeavesNoFile(String ending) throws Exception {
        assertEquals("", run(unique(), ending));
        assertEquals(List.of(), List.of(temporary.toFile().list()));
    }

    @Test
    void aShutdownHookCanRelease() throws Exception {
        String name = unique();
        run(name, "hook");
        assertTrue(Support.dlock("status", "--backend", REDIS, "-o", "json", name).contains("\"Free\""));
    }

    @Test
    void aLibraryThatCannotBeLoadedIsExplained() throws Exception {
        assertEquals("this dlock jar has no native library for linux-sparc", run("a", "return", "-Dos.arch=sparc"));
        String output = run("a", "return", "-Djava.io.tmpdir=" + temporary.resolve("missing"));
        assertTrue(output.contains("java.io.tmpdir that is writable"), output);
    }

    @Test
    void aSecondClassLoaderLoadsItsOwnCopy() throws Exception {
        Client.connect(REDIS).close();
        URL jar = Client.class.getProtectionDomain().getCodeSource().getLocation();
        try (var loader = new URLClassLoader(new URL[] {jar}, null)) {
            var connect = loader.loadClass(Client.class.getName()).getMethod("connect", String.class);
            Object client = connect.invoke(null, REDIS);
            assertEquals(loader, client.getClass().getClassLoader());
            ((AutoCloseable) client).close();
        }
    }
}
