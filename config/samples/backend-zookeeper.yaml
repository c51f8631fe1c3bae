# Every namespace, and every cluster that uses this ensemble and root, shares one set of keys.
apiVersion: dlock.dev/v1alpha1
kind: LockBackend
metadata:
  name: zookeeper
spec:
  url: zk://zk-0.example.com,zk-1.example.com,zk-2.example.com/dlock
  namespaceSelector: {}
  keyScope: Shared
