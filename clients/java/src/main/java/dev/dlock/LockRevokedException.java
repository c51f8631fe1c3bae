package dev.dlock;

/** The lock was revoked. Stop the work, and close the guard to let the next holder start. */
public final class LockRevokedException extends LockLostException {
    private static final long serialVersionUID = 1;

    public LockRevokedException(String message) {
        super(message);
    }
}
