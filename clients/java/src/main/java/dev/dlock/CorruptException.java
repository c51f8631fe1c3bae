package dev.dlock;

/** The stored lock is damaged, or is from a newer release. */
public final class CorruptException extends DlockException {
    private static final long serialVersionUID = 1;

    public CorruptException(String message) {
        super(message);
    }
}
