package dev.dlock;

/** A limit was reached. The message names it. */
public final class FullException extends DlockException {
    private static final long serialVersionUID = 1;

    public FullException(String message) {
        super(message);
    }
}
