package dev.dlock;

/** The wait ended before the lock was granted. The message says who holds the lock. */
public final class NotAcquiredException extends DlockException {
    private static final long serialVersionUID = 1;

    public NotAcquiredException(String message) {
        super(message);
    }
}
