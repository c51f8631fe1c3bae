# Its locks also exclude programs that use ShedLock's table in the same database.
apiVersion: dlock.dev/v1alpha1
kind: LockBackend
metadata:
  name: mysql-shedlock
spec:
  secretRef: {name: mysql, key: jdbc-url}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: billing}
  keyScope: Shared
  compatibility: ShedLock
  # UTC is right for usingDbTime(). Otherwise give the zone of the JVMs.
  table: shedlock?zone=UTC
