{{/* The name of the release's namespaced objects. It leaves room for a suffix. */}}
{{- define "dlock.name" -}}
{{- $name := ternary .Release.Name (printf "%s-dlock" .Release.Name) (contains "dlock" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{/* The name of its cluster-scoped objects, which no release in another namespace shares. */}}
{{- define "dlock.clusterName" -}}
{{ include "dlock.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "dlock.selectorLabels" -}}
app.kubernetes.io/name: dlock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dlock.labels" -}}
{{ include "dlock.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of a namespaced object that bears the release's name. */}}
{{- define "dlock.metadata" -}}
name: {{ include "dlock.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "dlock.labels" . | nindent 2 }}
{{- end }}

{{- define "dlock.clusterMetadata" -}}
name: {{ include "dlock.clusterName" . }}
labels:
  {{- include "dlock.labels" . | nindent 2 }}
{{- end }}
