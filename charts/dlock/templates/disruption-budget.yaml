apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "dlock.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "dlock.selectorLabels" . | nindent 6 }}
