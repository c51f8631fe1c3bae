package dev.dlock;

/** No answer came from the backend or the operator. Trying again may help. */
public final class UnreachableException extends DlockException {
    private static final long serialVersionUID = 1;

    public UnreachableException(String message) {
        super(message);
    }
}
