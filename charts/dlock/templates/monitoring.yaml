{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "dlock.labelledMetadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  # The alerts look for job="dlock", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "dlock.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "dlock.labelledMetadata" (list . .Values.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dlock.labelledMetadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  dlock.json: |-
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
