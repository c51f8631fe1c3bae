# At most three hold it at once.
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: exports
spec:
  permits: 3
  leaseDuration: 30s
