import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** DATA ROOT...: writes a snapshot in which each /ROOT/lock is about to run out of numbers. */
public class AgeSequence {
  public static void main(String[] arguments) throws Exception {
    var tree = new DataTree();
    for (int index = 1; index < arguments.length; index++) {
      var root = "/" + arguments[index];
      tree.createNode(root, new byte[0], Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 0);
      tree.createNode(root + "/lock", new byte[0], Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 0);
      tree.setCversionPzxid(root + "/lock", Integer.MAX_VALUE - 2, 1);
    }
    tree.lastProcessedZxid = 1;
    var data = new File(arguments[0]);
    new FileTxnSnapLog(data, data).save(tree, new ConcurrentHashMap<>(), true);
  }
}
