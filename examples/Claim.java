import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.time.Duration;
import java.util.UUID;
import java.util.regex.Pattern;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** java Claim.java LOCK: works in short steps while it holds the lock. Needs only the JDK. */
public class Claim implements AutoCloseable {
  private final HttpClient http = HttpClient.newBuilder().sslContext(trustOperator()).build();
  private final String url;
  private long token;
  private long deadline = System.nanoTime();

  public static void main(String[] args) throws Exception {
    try (var claim = new Claim(args[0])) {
      claim.acquire();
      for (int step = 0; step < 3; step++) {
        claim.renew();
        System.out.println("working with token " + claim.token); // must end before the deadline
      }
    }
  }

  Claim(String lock) throws Exception {
    url = String.format("%s/v1/namespaces/%s/locks/%s/claims/%s",
        System.getenv("DLOCK_SERVER"), System.getenv("DLOCK_NAMESPACE"), lock, UUID.randomUUID());
  }

  boolean isHeld() {
    return System.nanoTime() - deadline < 0;
  }

  void acquire() throws Exception {
    while (!isHeld()) {
      long sent = System.nanoTime();
      String held = call("PUT", 10, "");
      if (held != null) extend(sent, held);
    }
  }

  void renew() throws Exception {
    while (isHeld()) {
      long sent = System.nanoTime();
      String held = call("PUT", 0, "{\"fencingToken\": " + token + "}");
      if (held != null && isHeld()) {
        extend(sent, held);
        return;
      }
    }
    throw new IllegalStateException("the lock was lost: it was not renewed in time");
  }

  @Override
  public void close() throws Exception {
    call("DELETE", 0, "");
  }

  private void extend(long sent, String held) {
    token = number(held, "fencingToken");
    deadline = sent + Duration.ofMillis(number(held, "validForMs") * 98 / 100).toNanos();
  }

  /** Returns null if it is worth repeating, and throws on a refusal such as 410. */
  private String call(String method, int wait, String body) throws Exception {
    String bearer = Files.readString(Path.of(System.getenv("DLOCK_TOKEN_FILE"))).strip();
    var request = HttpRequest.newBuilder(URI.create(url + (wait > 0 ? "?wait=" + wait + "s" : "")))
        .method(method, BodyPublishers.ofString(body))
        .header("Authorization", "Bearer " + bearer)
        .timeout(Duration.ofSeconds(wait + 3));
    try {
      var answer = http.send(request.build(), BodyHandlers.ofString());
      if (answer.statusCode() == 202) return null;
      if (answer.statusCode() < 300) return answer.body();
      if (answer.statusCode() != 503) throw new IllegalStateException(answer.body());
    } catch (IOException error) {
      System.err.println(error);
    }
    Thread.sleep(200);
    return null;
  }

  private static long number(String json, String field) {
    var found = Pattern.compile("\"" + field + "\":(\\d+)").matcher(json).results().findFirst();
    return Long.parseLong(found.orElseThrow().group(1));
  }

  private static SSLContext trustOperator() throws Exception {
    var roots = KeyStore.getInstance(KeyStore.getDefaultType());
    roots.load(null, null);
    try (var pem = Files.newInputStream(Path.of(System.getenv("DLOCK_CA_FILE")))) {
      for (var ca : CertificateFactory.getInstance("X.509").generateCertificates(pem)) {
        roots.setCertificateEntry("dlock-" + roots.size(), ca);
      }
    }
    var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
    trust.init(roots);
    var tls = SSLContext.getInstance("TLS");
    tls.init(null, trust.getTrustManagers(), null);
    return tls;
  }
}
