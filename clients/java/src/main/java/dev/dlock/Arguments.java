package dev.dlock;

import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.TimeUnit;

/** Converts arguments for the Rust library, which checks their values. */
final class Arguments {
    private Arguments() {}

    /** Refuses what UTF-8 cannot hold, since two different names would then become one. */
    static String text(String what, String text) {
        if (!StandardCharsets.UTF_8.newEncoder().canEncode(Objects.requireNonNull(text, what))) {
            throw new InvalidException("the " + what + " contains half of a surrogate pair");
        }
        return text;
    }

    static String path(String what, Path path) {
        return text(what, Objects.requireNonNull(path, what).toString());
    }

    /** A negative duration counts as zero, and one above 292 years as 292 years. */
    static long nanos(String what, Duration duration) {
        return Math.max(0, TimeUnit.NANOSECONDS.convert(Objects.requireNonNull(duration, what)));
    }
}
