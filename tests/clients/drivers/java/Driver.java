import static java.nio.charset.StandardCharsets.UTF_8;

import dev.dlock.Client;
import dev.dlock.CorruptException;
import dev.dlock.DlockException;
import dev.dlock.FullException;
import dev.dlock.Guard;
import dev.dlock.InvalidException;
import dev.dlock.LockLostException;
import dev.dlock.LockRequest;
import dev.dlock.LockRevokedException;
import dev.dlock.NotAcquiredException;
import dev.dlock.NotOwnerException;
import dev.dlock.RefusedException;
import dev.dlock.Shards;
import dev.dlock.UnreachableException;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.net.Socket;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;

/** Carries out the commands of ../../README.md with the Java client. */
public class Driver {
    private static final Map<Class<?>, String> KINDS = Map.of(
            NotAcquiredException.class, "not-acquired",
            LockLostException.class, "lost",
            LockRevokedException.class, "revoked",
            NotOwnerException.class, "not-owner",
            UnreachableException.class, "unreachable",
            InvalidException.class, "invalid",
            FullException.class, "full",
            RefusedException.class, "refused",
            CorruptException.class, "corrupt");

    private static Client client;
    private static Guard guard;
    private static Shards shards;

    public static void main(String[] arguments) throws Exception {
        var commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var answers = new PrintStream(System.out, true, UTF_8);
        for (String line; (line = commands.readLine()) != null; ) {
            var fields = List.of(line.split("\t", -1));
            try {
                answers.println(run(fields.get(0), fields.subList(1, fields.size())));
            } catch (DlockException error) {
                String kind = KINDS.get(error.getClass());
                if (kind == null) {
                    throw error;
                }
                answers.println("error\t" + kind + "\t" + error.getMessage().replaceAll("\\s", " "));
            }
        }
        if (client != null) {
            client.close();
        }
    }

    private static String run(String command, List<String> fields) throws Exception {
        switch (command) {
            case "connect" -> client = fields.isEmpty() ? Client.fromEnv() : Client.connect(fields.get(0));
            case "acquire" -> {
                guard = acquire(fields);
                return "held\t" + guard.token();
            }
            case "slot" -> {
                return "numbers\t" + guard.slot();
            }
            case "tokens" -> {
                return "numbers\t" + String.join(" ", guard.tokens().stream().map(String::valueOf).toList());
            }
            case "check" -> {
                return guard.isHeld() ? "yes" : "no";
            }
            case "await-loss" -> {
                var loss = new CompletableFuture<LockLostException>();
                guard.onLost(loss::complete);
                throw loss.get();
            }
            case "release" -> guard.close();
            case "join" -> shards = client.lock(fields.get(0)).lease(Duration.ofMillis(Long.parseLong(fields.get(2))))
                    .shards(Integer.parseInt(fields.get(1)));
            case "next-shard" -> {
                Guard next = shards.iterator().next();
                return "numbers\t" + next.shard().orElseThrow() + " " + next.token();
            }
            case "leave" -> shards.close();
            case "count" -> count(Integer.parseInt(fields.get(0)), fields.subList(1, fields.size()));
            default -> throw new IllegalArgumentException("no command " + command);
        }
        return "ok";
    }

    private static Guard acquire(List<String> nameAndOptions) throws InterruptedException {
        LockRequest request = client.lock(nameAndOptions.get(0));
        var named = new ArrayList<LockRequest>();
        Duration timeout = null;
        for (String option : nameAndOptions.subList(1, nameAndOptions.size())) {
            String[] parts = option.split("=", 2);
            switch (parts[0]) {
                case "tag" -> request = request.tag(parts[1]);
                case "holder" -> request = request.holder(parts[1]);
                case "shared" -> request = request.shared();
                case "timeout" -> timeout = Duration.ofMillis(Long.parseLong(parts[1]));
                case "lease" -> request = request.lease(Duration.ofMillis(Long.parseLong(parts[1])));
                case "permits" -> request = request.permits(Integer.parseInt(parts[1]));
                case "priority" -> request = request.priority(Integer.parseInt(parts[1]));
                case "preempt-after" -> request = request.preemptAfter(Duration.ofMillis(Long.parseLong(parts[1])));
                case "and" -> {
                    named.add(request);
                    request = client.lock(parts[1]);
                }
                default -> throw new IllegalArgumentException("no option " + option);
            }
        }
        named.add(request);
        request = named.stream().reduce(LockRequest::and).orElseThrow();
        return timeout == null ? request.acquire() : request.acquire(timeout);
    }

    private static void count(int port, List<String> nameAndOptions) throws IOException, InterruptedException {
        while (true) {
            try (Guard held = acquire(nameAndOptions); var counter = new Socket("127.0.0.1", port)) {
                var answers = new BufferedReader(new InputStreamReader(counter.getInputStream(), UTF_8));
                counter.getOutputStream().write(("read " + held.token() + "\n").getBytes(UTF_8));
                long value = Long.parseLong(answers.readLine());
                Thread.sleep(20);
                counter.getOutputStream().write(("write " + held.token() + " " + (value + 1) + "\n").getBytes(UTF_8));
                answers.readLine();
            } catch (LockLostException | UnreachableException | NotAcquiredException error) {
                System.err.println("starting again: " + error.getMessage());
            }
        }
    }
}
