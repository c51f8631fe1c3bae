package dev.dlock;

import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.assertFails;
import static dev.dlock.Support.spawn;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.URI;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import javax.tools.ToolProvider;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.core.env.MapPropertySource;

/** Compiles and runs the examples in docs/clients/java.md. */
public class ManualTest {
    /** What the examples protect. It counts the calls that overlap. */
    public static final class Warehouse {
        private final List<Long> tokens = new CopyOnWriteArrayList<>();
        private final AtomicInteger inside = new AtomicInteger();
        private final AtomicInteger overlaps = new AtomicInteger();

        public Warehouse() {}

        public void ship(long order, long token) throws InterruptedException {
            if (inside.incrementAndGet() > 1) {
                overlaps.incrementAndGet();
            }
            tokens.add(token);
            Thread.sleep(20);
            inside.decrementAndGet();
        }

        public void cancel() {}
    }

    private static final String IMPORTS = """
            import dev.dlock.*;
            import dev.dlock.ManualTest.Warehouse;
            import java.time.Duration;
            import java.util.concurrent.*;
            import org.springframework.beans.factory.annotation.*;
            import org.springframework.context.annotation.*;
            import org.springframework.stereotype.*;
            """;
    private static final URI POSTGRES = URI.create(Support.env("POSTGRES_URL"));
    private static final String PASSWORD = "needs/no@escaping&%";

    private static final List<String> STATEMENT_CLASSES = new ArrayList<>();
    private static ClassLoader examples;

    /** The name of the test's own database too. */
    private final String user = Support.unique().replace('-', '_');

    public ManualTest() {}

    @BeforeAll
    static void compile(@TempDir Path directory) throws Exception {
        String page = Files.readString(Support.REPOSITORY.resolve("docs/clients/java.md"));
        var blocks = Pattern.compile("```java\n(.*?)```", Pattern.DOTALL).matcher(page);
        var arguments = new ArrayList<>(List.of("-d", directory.toString()));
        while (blocks.find()) {
            String code = blocks.group(1);
            String name = "Example" + blocks.start();
            if (!code.startsWith("@")) {
                STATEMENT_CLASSES.add(name);
                code = """
                        public class %s {
                            public static Client client;
                            public static void run(String url, Warehouse warehouse) throws Exception { %s }
                        }""".formatted(name, code);
            }
            arguments.add(Files.writeString(directory.resolve(name + ".java"), IMPORTS + code).toString());
        }
        assertEquals(0, ToolProvider.getSystemJavaCompiler().run(null, null, null, arguments.toArray(String[]::new)));
        examples = new URLClassLoader(new URL[] {directory.toUri().toURL()});
    }

    @Test
    void theStatementsRun() throws Exception {
        assertFalse(STATEMENT_CLASSES.isEmpty());
        try (Client client = Client.builder(REDIS).namespace(Support.unique()).connect()) {
            for (String name : STATEMENT_CLASSES) {
                var warehouse = new Warehouse();
                Class<?> example = examples.loadClass(name);
                example.getField("client").set(null, client);
                example.getMethod("run", String.class, Warehouse.class).invoke(null, REDIS, warehouse);
                assertTrue(warehouse.tokens.get(0) > 0, name);
            }
        }
    }

    @Test
    void theSpringServiceAndInstancesThatUseTheLockTableKeepEachOtherOut() throws Exception {
        withDatabase("""
                CREATE TABLE lock (id bigserial PRIMARY KEY, tag text NOT NULL UNIQUE,
                    create_at timestamp NOT NULL, expire_at timestamp NOT NULL)""", url -> {
            var warehouse = new Warehouse();
            try (var spring = startSpring(url, warehouse)) {
                Object orders = spring.getBean("orders");
                var ship = orders.getClass().getDeclaredMethod("ship", long.class);
                ship.setAccessible(true);
                Callable<Object> moved = () -> ship.invoke(orders, 42L);
                Callable<Object> old = () -> shipWithLockTable(url, warehouse);
                var instances = Stream.of(moved, moved, old, old).map(instance -> spawn(() -> {
                    for (int round = 0; round < 10; round++) {
                        instance.call();
                        Thread.sleep(30);
                    }
                    return null;
                })).toList();
                for (var instance : instances) {
                    instance.get();
                }
            }
            assertEquals(40, warehouse.tokens.size());
            assertEquals(0, warehouse.overlaps.get());
        });
    }

    @Test
    void shedLockAndDlockKeepEachOtherOut() throws Exception {
        String take = """
                UPDATE shedlock SET lock_until = timezone('utc', now()) + interval '1 minute', locked_by = 'old'
                WHERE name = 'nightly' AND lock_until <= timezone('utc', now())""";
        withDatabase("""
                CREATE TABLE shedlock (name varchar(64) PRIMARY KEY, lock_until timestamp NOT NULL,
                    locked_at timestamp NOT NULL, locked_by varchar(255) NOT NULL)""", url -> {
            try (Client client = Client.builder(url).user(user).password(PASSWORD)
                    .compatibility(Compatibility.SHED_LOCK).table("shedlock?zone=UTC").connect()) {
                try (Guard guard = client.lock("nightly").acquire()) {
                    assertEquals(0, update(url, take));
                    guard.ensureHeld();
                }
                Support.eventually(() -> update(url, take) == 1);
                assertFails(NotAcquiredException.class, "ShedLock (old)", () -> client.lock("nightly").acquire(Duration.ZERO));
            }
        });
    }

    private AnnotationConfigApplicationContext startSpring(String url, Warehouse warehouse) throws Exception {
        var spring = new AnnotationConfigApplicationContext();
        spring.setClassLoader(examples);
        spring.getEnvironment().getPropertySources().addFirst(new MapPropertySource("test", Map.of(
                "spring.datasource.url", url,
                "spring.datasource.username", user,
                "spring.datasource.password", PASSWORD)));
        spring.getBeanFactory().registerSingleton("warehouse", warehouse);
        spring.register(examples.loadClass("Locks"), examples.loadClass("Orders"));
        spring.refresh();
        return spring;
    }

    /** What an instance does before it has moved. */
    private Object shipWithLockTable(String url, Warehouse warehouse) throws Exception {
        Support.eventually(() -> update(url, """
                INSERT INTO lock (tag, create_at, expire_at)
                VALUES ('order-42', timezone('utc', now()), timezone('utc', now()) + interval '1 minute')
                ON CONFLICT (tag) DO UPDATE SET create_at = excluded.create_at, expire_at = excluded.expire_at
                WHERE lock.expire_at < excluded.create_at""") == 1);
        warehouse.ship(42, 0);
        return update(url, "DELETE FROM lock WHERE tag = 'order-42'");
    }

    private interface DatabaseTest {
        void run(String jdbcUrl) throws Exception;
    }

    private void withDatabase(String definition, DatabaseTest test) throws Exception {
        // The JDBC driver refuses a password with as few SCRAM iterations as the test server's default.
        psql("SET scram_iterations = 4096; CREATE ROLE %1$s LOGIN PASSWORD '%2$s' ROLE CURRENT_USER".formatted(user, PASSWORD));
        psql("CREATE DATABASE %1$s OWNER %1$s".formatted(user));
        try {
            String url = "jdbc:postgresql://" + POSTGRES.getHost() + ":" + POSTGRES.getPort() + "/" + user;
            update(url, definition);
            test.run(url);
        } finally {
            psql("DROP DATABASE " + user + " WITH (FORCE)");
            psql("DROP ROLE " + user);
        }
    }

    private static void psql(String sql) throws Exception {
        Support.run(new ProcessBuilder("psql", "-X", "-c", sql, POSTGRES.toString()));
    }

    private int update(String url, String sql) throws SQLException {
        try (Connection connection = DriverManager.getConnection(url, user, PASSWORD)) {
            return connection.createStatement().executeUpdate(sql);
        }
    }
}
