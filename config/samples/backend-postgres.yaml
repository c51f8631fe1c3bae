# The Secret goes in the operator's namespace:
#   kubectl -n dlock-system create secret generic postgres --from-literal=url=postgres://user:password@host/database
apiVersion: dlock.dev/v1alpha1
kind: LockBackend
metadata:
  name: postgres
spec:
  secretRef: {name: postgres}
  namespaceSelector: {}
---
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: orders
spec:
  backendRef: {name: postgres}
