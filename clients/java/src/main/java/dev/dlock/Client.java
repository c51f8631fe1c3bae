package dev.dlock;

import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.LongConsumer;

/**
 * Takes locks. Make one client and share it: its threads share connections and round trips.
 *
 * <pre>{@code
 * try (Guard guard = client.lock("nightly").acquire(Duration.ofMinutes(1))) {
 *     report(guard.token());
 * }
 * }</pre>
 */
public final class Client implements AutoCloseable {
    final long number;
    /** What threads hold through this client's {@link FencedLock}s. */
    final Map<FencedLock.Owner, FencedLock.Hold> holds = new ConcurrentHashMap<>();

    Client(LongConsumer connect) {
        Call call = Call.start(connect);
        call.await();
        number = call.number;
    }

    /**
     * A client for the backend at {@code url}, which may be a JDBC URL. It connects when it is first
     * used.
     */
    public static Client connect(String url) {
        return builder(url).connect();
    }

    /** Starts to describe a client, for settings such as TLS and compatibility. */
    public static ClientBuilder builder(String url) {
        return new ClientBuilder(url);
    }

    /**
     * A client for the backend in {@code DLOCK_BACKEND}, or else for the operator in
     * {@code DLOCK_SERVER}, with {@code DLOCK_TOKEN_FILE} and {@code DLOCK_CA_FILE}.
     */
    public static Client fromEnv() {
        return new Client(call -> Native.fromEnv(call));
    }

    /**
     * A client that goes through the operator, for the locks in its token's namespace.
     *
     * @param server the operator's URL, or several with commas between them
     * @param tokenFile a file with a ServiceAccount token for the audience {@code dlock}
     * @param caFile a file with the certificates to trust, or null to trust the system's
     */
    public static Client connectToOperator(String server, Path tokenFile, Path caFile) {
        String urls = Arguments.text("server", server);
        String token = Arguments.path("token file", tokenFile);
        String ca = caFile == null ? null : Arguments.path("CA file", caFile);
        return new Client(call -> Native.connectToOperator(call, urls, token, ca));
    }

    /** Starts to describe a claim on the lock {@code name}. */
    public LockRequest lock(String name) {
        return new LockRequest(this, name);
    }

    /**
     * Ends this client's waits, and any later ones, with {@link IllegalStateException}. It waits up to
     * two seconds for their claims to leave the queues. An open guard keeps its lock until it is
     * closed itself, since its work may still be running. The client's {@link Shards} are closed too.
     * Closing again does nothing.
     */
    @Override
    public void close() {
        Call.start(call -> Native.close(call, number)).await();
    }
}
