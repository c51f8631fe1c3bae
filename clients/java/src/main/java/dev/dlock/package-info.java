/**
 * Locks on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper, or through dlock's operator.
 * Start at {@link dev.dlock.Client}.
 *
 * <p>Every class is safe to share between threads, except {@link dev.dlock.ClientBuilder}. A null
 * argument throws {@link NullPointerException} unless its method allows one.
 */
package dev.dlock;
