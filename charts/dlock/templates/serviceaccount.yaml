apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "dlock.metadata" . | nindent 2 }}
