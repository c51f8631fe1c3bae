package dev.dlock;

import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * The settings of a client that talks to a backend itself. A setting outranks the same setting in
 * the URL. One that the backend has no use for is refused by {@link #connect}.
 */
public final class ClientBuilder {
    private final String url;
    private final List<String> settings = new ArrayList<>();

    ClientBuilder(String url) {
        this.url = Arguments.text("URL", url);
    }

    /** Makes each key {@code <namespace>/<name>}, as the operator does. */
    public ClientBuilder namespace(String namespace) {
        return set("namespace", namespace);
    }

    /** The name that others see. By default it is the pod's or the host's. */
    public ClientBuilder holder(String holder) {
        return set("holder", holder);
    }

    /** The user to log in as. It needs no escaping. */
    public ClientBuilder user(String user) {
        return set("user", user);
    }

    /** The password to log in with. It needs no escaping. */
    public ClientBuilder password(String password) {
        return set("password", password);
    }

    /** A file with the password, which is read again at each login. ZooKeeper does not take one. */
    public ClientBuilder passwordFile(Path file) {
        return set("passwordFile", Arguments.path("password file", file));
    }

    /** Turns TLS on, and trusts the certificates in this PEM text in place of the system's roots. */
    public ClientBuilder caCertificate(String pem) {
        return set("caCertificate", pem);
    }

    /** Turns TLS on, and shows the server this certificate chain. Both arguments are PEM text. */
    public ClientBuilder clientCertificate(String chain, String privateKey) {
        return set("clientCertificate", chain, privateKey);
    }

    /** Also keeps out programs that lock in this other way. */
    public ClientBuilder compatibility(Compatibility compatibility) {
        return set("compatibility", Objects.requireNonNull(compatibility, "compatibility").setting);
    }

    /** The table of those programs, as {@code [SCHEMA.]NAME[?zone=ZONE]}. */
    public ClientBuilder table(String table) {
        return set("table", table);
    }

    /**
     * Sets the backend's longest lease, which at first is 30 seconds. The limit is kept in the
     * backend and binds every client. It is also how long grants pause after a failover.
     */
    public ClientBuilder maxLease(Duration maxLease) {
        return set("maxLease", Long.toString(Arguments.nanos("maxLease", maxLease)));
    }

    /** The kubeconfig to use on {@code kubernetes}. */
    public ClientBuilder kubeconfig(Path file) {
        return set("kubeconfig", Arguments.path("kubeconfig", file));
    }

    /** The kubeconfig's context to use on {@code kubernetes}. */
    public ClientBuilder context(String context) {
        return set("context", context);
    }

    /** Checks the settings and reads local files. The client connects when it is first used. */
    public Client connect() {
        return new Client(call -> Native.connect(call, url, settings.toArray(String[]::new)));
    }

    private ClientBuilder set(String name, String... values) {
        for (String value : values) {
            Arguments.text(name, value);
        }
        settings.add(name);
        settings.addAll(List.of(values));
        return this;
    }
}
