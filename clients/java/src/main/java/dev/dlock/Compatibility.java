package dev.dlock;

/** Another way of locking, whose users and dlock's holders keep each other out. */
public enum Compatibility {
    /** A table with a unique {@code tag}, a {@code create_at} and an {@code expire_at}. */
    LOCK_TABLE("LockTable"),
    /** ShedLock's JDBC table. */
    SHED_LOCK("ShedLock"),
    /** Redis's {@code SET key value NX PX}, as in Spring's {@code setIfAbsent}. */
    SET_NX("SetNX"),
    /** Leader election with a Lease, as client-go does it. */
    CLIENT_GO("ClientGo"),
    /** Curator's {@code InterProcessMutex}. */
    CURATOR("Curator");

    final String setting;

    Compatibility(String setting) {
        this.setting = setting;
    }
}
