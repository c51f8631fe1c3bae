# The Secret redis has the URL, such as rediss://:password@host:6379.
# The Secret redis-tls has ca.crt and, for a client certificate, tls.crt and tls.key.
apiVersion: dlock.dev/v1alpha1
kind: LockBackend
metadata:
  name: redis
spec:
  secretRef: {name: redis}
  tls:
    secretRef: {name: redis-tls}
  namespaceSelector:
    matchLabels: {team: payments}
  maxLeaseDuration: 15s
