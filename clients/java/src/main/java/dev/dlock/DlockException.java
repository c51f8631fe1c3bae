package dev.dlock;

/** A lock could not be taken, kept or released. No message holds a password. */
public class DlockException extends RuntimeException {
    private static final long serialVersionUID = 1;

    public DlockException(String message) {
        super(message);
    }
}
