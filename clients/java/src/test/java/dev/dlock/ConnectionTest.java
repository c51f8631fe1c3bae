package dev.dlock;

import static dev.dlock.Support.REDIS;
import static dev.dlock.Support.assertFails;
import static dev.dlock.Support.unique;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Base64;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The settings reach the Rust library. */
class ConnectionTest {
    @TempDir
    Path directory;

    @Test
    void tlsWithAClientCertificateAndAPasswordFile() throws Exception {
        Support.run(new ProcessBuilder(("openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem"
                + " -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
                + " -addext basicConstraints=critical,CA:FALSE").split(" ")).directory(directory.toFile()));
        String certificate = Files.readString(directory.resolve("cert.pem"));
        String key = Files.readString(directory.resolve("key.pem"));
        Path password = Files.writeString(directory.resolve("password"), "sesame\n");
        Path log = directory.resolve("log");
        int port;
        try (var free = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
            port = free.getLocalPort();
        }
        Process redis = new ProcessBuilder(Support.REPOSITORY + "/scripts/servers/redis", directory.toString(), "0",
                "--tls-port", "" + port, "--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem",
                "--tls-ca-cert-file", "cert.pem", "--requirepass", "sesame").redirectOutput(log.toFile()).start();
        try {
            Support.eventually(() -> Files.readString(log).contains("Ready to accept") || !redis.isAlive());
            assertTrue(redis.isAlive(), Files.readString(log));
            Support.dlock("init", "--backend", ("rediss://:sesame@127.0.0.1:" + port + "?ssl_ca_certs=DIR/cert.pem"
                    + "&ssl_certfile=DIR/cert.pem&ssl_keyfile=DIR/key.pem").replace("DIR", directory.toString()));
            var builder = Client.builder("redis://127.0.0.1:" + port).maxLease(Duration.ofSeconds(3))
                    .caCertificate(certificate).clientCertificate(certificate, key);
            try (Client wrong = builder.password("guess").connect()) {
                var refusal = assertThrows(RefusedException.class, wrong.lock("a").lease(Duration.ofSeconds(3))::acquire);
                assertFalse(refusal.getMessage().contains("guess"));
            }
            try (Client client = builder.passwordFile(password).connect()) {
                client.lock("a").lease(Duration.ofSeconds(3)).acquire().close();
                assertFails(InvalidException.class, "lease", client.lock("a").lease(Duration.ofSeconds(4))::acquire);
            }
        } finally {
            redis.destroyForcibly().waitFor();
        }
    }

    @Test
    void aNamespaceIsPartOfTheKeyAndTheHolderIsShown() throws Exception {
        String name = unique();
        try (Client team = Client.builder(REDIS).namespace("team").holder("billing").connect();
                Client plain = Client.connect(REDIS);
                Guard guard = team.lock(name).acquire()) {
            assertFails(NotAcquiredException.class, "billing", () -> plain.lock("team/" + name).acquire(Duration.ZERO));
            guard.ensureHeld();
        }
    }

    @Test
    void aKubeconfigAndItsContextAreRead() throws Exception {
        var builder = Client.builder("kubernetes").kubeconfig(Path.of(Support.env("KUBECONFIG")));
        try (Client client = builder.connect()) {
            client.lock(unique()).acquire().close();
        }
        assertFails(DlockException.class, "elsewhere", builder.context("elsewhere")::connect);
    }

    @Test
    void theOperatorsFilesAreReadAndItsSilenceIsUnreachable() throws Exception {
        var silent = new Proxy();
        silent.cut();
        String server = "https://" + URI.create(silent.url()).getAuthority();
        Path token = directory.resolve("token");
        assertFails(DlockException.class, token.toString(), () -> Client.connectToOperator(server, token, null));

        String claims = """
                {"iss": "test", "aud": ["dlock"], "nbf": 0, "exp": 4000000000,
                 "kubernetes.io": {"namespace": "team", "serviceaccount": {"name": "app", "uid": "1"}}}""";
        var base64 = Base64.getUrlEncoder().withoutPadding();
        Files.writeString(token, "e30." + base64.encodeToString(claims.getBytes(UTF_8)) + ".unsigned");
        try (Client client = Client.connectToOperator(server, token, null)) {
            assertThrows(UnreachableException.class, client.lock("a")::tryAcquire);
        }
        Path ca = directory.resolve("missing-ca");
        assertFails(DlockException.class, ca.toString(),
                () -> Client.connectToOperator(server, token, ca).lock("a").tryAcquire());
    }
}
