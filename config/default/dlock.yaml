# Generated from charts/dlock by `make generate`.
---
# Source: dlock/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: dlock
      app.kubernetes.io/instance: "dlock"

---
# Source: dlock/templates/serviceaccount.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"

---
# Source: dlock/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dlock.dlock-system
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [dlock.dev]
    resources: [distributedlocks, lockbackends]
    verbs: [get, list, watch]
  - apiGroups: [dlock.dev]
    resources: [distributedlocks/status, lockbackends/status]
    verbs: [get, patch, update]
  # A holder's marks are a label, an annotation and a condition.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # The built-in backend keeps each lock in a Lease in the lock's namespace.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # A backend's namespaceSelector matches their labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # The operator keeps the caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [dlock.dlock-system]
    verbs: [get, list, watch, patch]
---
# Source: dlock/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dlock.dlock-system:view
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [dlock.dev]
    resources: [distributedlocks]
    verbs: [get, list, watch]
---
# Source: dlock/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dlock.dlock-system:edit
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [dlock.dev]
    resources: [distributedlocks]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]

---
# Source: dlock/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dlock.dlock-system
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: dlock.dlock-system
subjects:
  - kind: ServiceAccount
    name: dlock
    namespace: "dlock-system"
---
# Source: dlock/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
rules:
  # RBAC cannot limit `create` to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [dlock-tls]
    verbs: [update, patch]
---
# Source: dlock/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: dlock
subjects:
  - kind: ServiceAccount
    name: dlock
    namespace: "dlock-system"

---
# Source: dlock/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
  ports:
    - {name: https, port: 443, targetPort: https, protocol: TCP}
    - {name: metrics, port: 8080, targetPort: metrics, protocol: TCP}

---
# Source: dlock/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dlock
  namespace: "dlock-system"
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  # A replica leaves only when its successor is ready, so claims always have one to renew with.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: dlock
      app.kubernetes.io/instance: "dlock"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: dlock
        app.kubernetes.io/name: dlock
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: dlock
      # A Service named dlock would otherwise set DLOCK_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "example.invalid/dlock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --listen=0.0.0.0:8443
            - --metrics-listen=0.0.0.0:8080
            - --namespace=dlock-system
            - --service=dlock
            - --tls-secret=dlock-tls
            - --webhook-configuration=dlock.dlock-system
            - --inject-server-url=https://dlock.dlock-system.svc
            - --inject-pull-policy=IfNotPresent
          env:
            - name: DLOCK_POD_NAME
              valueFrom:
                fieldRef: {apiVersion: v1, fieldPath: metadata.name}
            - name: DLOCK_INJECT_IMAGE
              value: "example.invalid/dlock:0.1.0"
          ports:
            - {name: https, containerPort: 8443, protocol: TCP}
            - {name: metrics, containerPort: 8080, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: dlock
              app.kubernetes.io/instance: "dlock"
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: dlock
              app.kubernetes.io/instance: "dlock"
      nodeSelector:
        kubernetes.io/os: linux

---
# Source: dlock/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: dlock.dlock-system
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: inject.dlock.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that asked for a lock must not start without one.
    failurePolicy: Fail
    timeoutSeconds: 10
    # The operator writes the caBundle, so that every render is the same.
    clientConfig:
      service:
        name: dlock
        namespace: "dlock-system"
        path: /inject
        port: 443
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
        scope: Namespaced
    objectSelector:
      matchExpressions:
        - {key: dlock.dev/inject, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["dlock-system"]}
