{{- /* Helm never upgrades what is in a chart's crds directory, so these are templates. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $metadata := dict "labels" (include "dlock.labels" $ | fromYaml) "annotations" (include "dlock.keep" $ | fromYaml) }}
---
{{ merge ($.Files.Get $path | fromYaml) (dict "metadata" $metadata) | toYaml }}
{{- end }}
{{- end }}
