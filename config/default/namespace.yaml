apiVersion: v1
kind: Namespace
metadata:
  name: dlock-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
