apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "dlock.clusterName" . }}:view
  labels:
    {{- include "dlock.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [dlock.dev]
    resources: [distributedlocks]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "dlock.clusterName" . }}:edit
  labels:
    {{- include "dlock.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [dlock.dev]
    resources: [distributedlocks]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
