{{- /*
Helm refuses a release with a kind that the cluster does not know yet. So the install that brings
the CRDs makes the backends in a hook, marked as the release's own, and later upgrades adopt them.
Hooks are made anew at each upgrade, which a backend in use must not be.
`lookup` finds nothing under `helm template`, whose output therefore has no hook.
*/}}
{{- $known := .Capabilities.APIVersions.Has "dlock.dev/v1alpha1/LockBackend" }}
{{- range $name, $spec := .Values.backends }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$" $name) }}
{{- fail (printf "backends.%s: a name takes lower-case letters, digits, '-' and '.'" $name) }}
{{- end }}
{{- if eq (hasKey $spec "url") (hasKey $spec "secretRef") }}
{{- fail (printf "backends.%s: set either url or secretRef" $name) }}
{{- end }}
{{- /* Helm 3 changes nothing in a custom resource as it adopts it, and would never catch up. */}}
{{- if and $known (hasPrefix "v3." $.Capabilities.HelmVersion.Version) }}
{{- $live := dig "metadata" "annotations" dict (lookup "dlock.dev/v1alpha1" "LockBackend" "" $name) }}
{{- $adopts := or $.Release.IsInstall (eq (get $live "dlock.dev/adopt-at-revision") (toString $.Release.Revision)) }}
{{- $earlier := get $live "dlock.dev/chart-values" }}
{{- if and $adopts $earlier (ne $earlier (toJson $spec)) }}
{{- fail (printf "backends.%s: Helm 3 cannot change a backend in the step that adopts it. Run this once with the settings in its annotation dlock.dev/chart-values, and then upgrade" $name) }}
{{- end }}
{{- end }}
---
apiVersion: dlock.dev/v1alpha1
kind: LockBackend
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "dlock.labels" $ | nindent 4 }}
    app.kubernetes.io/managed-by: {{ $.Release.Service }}
  annotations:
    {{- include "dlock.keep" $ | nindent 4 }}
    dlock.dev/chart-values: {{ toJson $spec | quote }}
    {{- if and (not $known) (lookup "v1" "Namespace" "" "kube-system") }}
    helm.sh/hook: post-install,post-upgrade
    dlock.dev/adopt-at-revision: {{ add1 $.Release.Revision | quote }}
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
    {{- end }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
