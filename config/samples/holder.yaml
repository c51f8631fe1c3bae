# kubectl wait --for=condition=Acquired --timeout=1h dlock/deploy-1234
# Delete the object to release the lock.
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: deploy-1234
spec:
  key: production
  holder: pipeline-1234
  holdFor: 30m
