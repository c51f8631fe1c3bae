{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dlock.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dlock.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := dict "https" .Values.networkPolicy.apiFrom "metrics" .Values.networkPolicy.metricsFrom }}
    - ports:
        - {port: {{ $port }}, protocol: TCP}
      {{- with $peers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
