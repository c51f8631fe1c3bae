package dev.dlock;

/** The claim belongs to another caller. */
public final class NotOwnerException extends LockLostException {
    private static final long serialVersionUID = 1;

    public NotOwnerException(String message) {
        super(message);
    }
}
