# Holds beside other shared holders of the key, and keeps exclusive ones out.
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: backup
spec:
  key: schema
  holder: backup
  holdFor: 1h30m
  mode: Shared
