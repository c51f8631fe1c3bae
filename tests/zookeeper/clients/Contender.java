import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryForever;

/** HOSTS LOCK COUNTER ROUNDS: increments a file under the lock, then keeps the lock. */
public class Contender {
  public static void main(String[] arguments) throws Exception {
    var client = CuratorFrameworkFactory.newClient(arguments[0], new RetryForever(100));
    client.start();
    var lock = new InterProcessMutex(client, arguments[1]);
    var counter = Path.of(arguments[2]);
    for (int round = Integer.parseInt(arguments[3]); round > 0; round--) {
      lock.acquire();
      int seen = Integer.parseInt(Files.readString(counter));
      Thread.sleep(3);
      Files.writeString(counter, Integer.toString(seen + 1));
      lock.release();
    }
    lock.acquire();
    System.out.println("holding");
    Thread.sleep(Long.MAX_VALUE);
  }
}
