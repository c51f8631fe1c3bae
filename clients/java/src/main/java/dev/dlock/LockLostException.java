package dev.dlock;

/** The lock is lost, and another holder may have it already. Stop the work. */
public class LockLostException extends DlockException {
    private static final long serialVersionUID = 1;

    public LockLostException(String message) {
        super(message);
    }
}
