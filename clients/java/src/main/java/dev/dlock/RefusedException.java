package dev.dlock;

/** The server refused, because of a password, a certificate, a privilege or a setting. */
public final class RefusedException extends DlockException {
    private static final long serialVersionUID = 1;

    public RefusedException(String message) {
        super(message);
    }
}
