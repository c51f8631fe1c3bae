package dev.dlock;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.net.URI;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

/** A route to the shared Redis that a test can cut. */
final class Proxy {
    private final ServerSocket listener = new ServerSocket(0, 50, InetAddress.getLoopbackAddress());
    /** Keeps the collector from closing the sockets of a route that is cut. */
    private final Queue<Socket> sockets = new ConcurrentLinkedQueue<>();
    private volatile boolean isCut;

    Proxy() throws IOException {
        URI redis = URI.create(Support.REDIS);
        Support.spawn(() -> {
            while (true) {
                Socket near = listener.accept();
                Socket far = new Socket(redis.getHost(), redis.getPort());
                forward(near, far);
                forward(far, near);
            }
        });
    }

    String url() {
        return "redis://127.0.0.1:" + listener.getLocalPort();
    }

    /** From now on nothing passes. The port stays taken, so that no other server can get it. */
    void cut() {
        isCut = true;
    }

    private void forward(Socket from, Socket to) throws IOException {
        sockets.add(from);
        to.setTcpNoDelay(true);
        Support.spawn(() -> {
            var buffer = new byte[8192];
            for (int length; (length = from.getInputStream().read(buffer)) > 0 && !isCut; ) {
                to.getOutputStream().write(buffer, 0, length);
            }
            return null;
        });
    }
}
