import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.util.ArrayList;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;

/** A benchmark worker for Curator's InterProcessMutex; cycles/contender.rs gives the protocol. */
public class CuratorWorker {
    static StringBuilder cycleUntil(long end, CuratorFramework client, String key) throws Exception {
        var mutex = new InterProcessMutex(client, "/peer/" + key);
        var waits = new StringBuilder();
        for (long asked = System.nanoTime(); asked < end; asked = System.nanoTime()) {
            mutex.acquire();
            waits.append(' ').append((System.nanoTime() - asked) / 1000);
            mutex.release();
        }
        return waits;
    }

    public static void main(String[] arguments) throws Exception {
        var hosts = URI.create(arguments[0]).getAuthority();
        var client = CuratorFrameworkFactory.newClient(hosts, 15_000, 15_000, new RetryNTimes(3, 100));
        client.start();
        var threads = Executors.newCachedThreadPool();
        var orders = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = orders.readLine()) != null; ) {
            var words = order.split(" ");
            long started = System.nanoTime();
            long end = started + Long.parseLong(words[3]) * 1_000_000;
            var clients = new ArrayList<Callable<StringBuilder>>();
            for (int n = 0; n < Integer.parseInt(words[0]); n++) {
                var key = words[2].equals("one") ? words[1] : words[1] + "-" + n;
                clients.add(() -> cycleUntil(end, client, key));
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
