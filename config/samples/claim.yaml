# In a pod with the ServiceAccount reports: dlock run nightly -- ./report.sh
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: nightly
spec:
  serviceAccountNames: [reports]
