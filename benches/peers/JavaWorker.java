import dev.dlock.Client;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.util.ArrayList;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.function.Function;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;

/**
 * A benchmark worker for Curator's InterProcessMutex or dlock's Java client: the arguments are
 * "curator" or "dlock", and a URL. cycles/contender.rs gives the protocol.
 */
public class JavaWorker {
    /** Waits for one lock. Closing the result releases it. */
    interface Mutex extends Callable<AutoCloseable> {}

    static Function<String, Mutex> curator(String url) {
        var hosts = URI.create(url).getAuthority();
        var client = CuratorFrameworkFactory.newClient(hosts, 15_000, 15_000, new RetryNTimes(3, 100));
        client.start();
        return key -> {
            var mutex = new InterProcessMutex(client, "/peer/" + key);
            return () -> {
                mutex.acquire();
                return mutex::release;
            };
        };
    }

    static Function<String, Mutex> dlock(String url) {
        var client = Client.connect(url);
        return key -> {
            var lock = client.lock(key).asLock();
            return () -> {
                lock.lock();
                return lock::unlock;
            };
        };
    }

    static StringBuilder cycleUntil(long end, Mutex mutex) throws Exception {
        var waits = new StringBuilder();
        for (long asked = System.nanoTime(); asked < end; asked = System.nanoTime()) {
            var held = mutex.call();
            waits.append(' ').append((System.nanoTime() - asked) / 1000);
            held.close();
        }
        return waits;
    }

    public static void main(String[] arguments) throws Exception {
        var mutexes = arguments[0].equals("curator") ? curator(arguments[1]) : dlock(arguments[1]);
        var threads = Executors.newCachedThreadPool();
        var orders = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = orders.readLine()) != null; ) {
            var words = order.split(" ");
            long started = System.nanoTime();
            long end = started + Long.parseLong(words[3]) * 1_000_000;
            var clients = new ArrayList<Callable<StringBuilder>>();
            for (int n = 0; n < Integer.parseInt(words[0]); n++) {
                var key = words[2].equals("one") ? words[1] : words[1] + "-" + n;
                clients.add(() -> cycleUntil(end, mutexes.apply(key)));
            }
            var finished = threads.invokeAll(clients);
            var line = new StringBuilder().append((System.nanoTime() - started) / 1000);
            for (var waits : finished) {
                line.append(waits.get());
            }
            System.out.println(line);
        }
        System.exit(0);
    }
}
