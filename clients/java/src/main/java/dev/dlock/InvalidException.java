package dev.dlock;

/** The input is wrong, and will be wrong next time too. */
public final class InvalidException extends DlockException {
    private static final long serialVersionUID = 1;

    public InvalidException(String message) {
        super(message);
    }
}
