package dev.dlock;

/**
 * Why a call failed. It becomes a new exception each time that it is thrown, so that the stack trace
 * is the caller's, and try-with-resources never has an exception suppress itself.
 */
record Failure(String kind, String message) {
    /** Reads the kind, a space and the message. Null stays null. */
    static Failure decode(String encoded) {
        if (encoded == null) {
            return null;
        }
        int space = encoded.indexOf(' ');
        return new Failure(encoded.substring(0, space), encoded.substring(space + 1));
    }

    boolean isInterrupt() {
        return kind.equals("interrupted");
    }

    RuntimeException toException() {
        return switch (kind) {
            case "not-acquired" -> new NotAcquiredException(message);
            case "lost", "revoked", "not-owner" -> toLoss();
            case "unreachable" -> new UnreachableException(message);
            case "invalid" -> new InvalidException(message);
            case "full" -> new FullException(message);
            case "refused" -> new RefusedException(message);
            case "corrupt" -> new CorruptException(message);
            case "closed" -> new IllegalStateException(message);
            default -> new DlockException(message);
        };
    }

    /** The exception for a lock that this failure has ended. */
    LockLostException toLoss() {
        return switch (kind) {
            case "revoked" -> new LockRevokedException(message);
            case "not-owner" -> new NotOwnerException(message);
            default -> new LockLostException(message);
        };
    }
}
