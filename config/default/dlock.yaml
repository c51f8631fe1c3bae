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
# Source: dlock/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: dlock
    app.kubernetes.io/name: dlock
    app.kubernetes.io/version: 0.1.0
  name: distributedlocks.dlock.dev
spec:
  group: dlock.dev
  names:
    kind: DistributedLock
    plural: distributedlocks
    shortNames:
    - dlock
    - dlocks
    singular: distributedlock
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.holders[0].name
      name: Holder
      type: string
    - jsonPath: .status.holders[0].fencingToken
      name: Token
      type: integer
    - jsonPath: .status.waiters
      name: Waiters
      type: integer
    - jsonPath: .status.backend
      name: Backend
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.position
      name: Position
      priority: 1
      type: integer
    - jsonPath: .status.key
      name: Key
      priority: 1
      type: string
    - jsonPath: .status.holders[0].cluster
      name: Cluster
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A lock, a semaphore, or an election among pods.
        properties:
          spec:
            default: {}
            description: What is locked, and who takes it. With neither `podSelector`
              nor `holder`, programs claim it through the operator's API.
            properties:
              backendRef:
                description: The LockBackend that keeps the lock. Without it, Kubernetes
                  Leases do. Immutable.
                nullable: true
                properties:
                  name:
                    description: The LockBackend's name.
                    maxLength: 63
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              holdFor:
                description: 'Required with `holder`: the lock is released this long
                  after the grant, such as `30m` or `1d12h`, or never, with `forever`.
                  It may be extended, but not shortened.'
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: holdFor must be forever, or a duration of at least 1s,
                    such as 30m, 1h30m or 2d
                  rule: 'self.lowerAscii() == ''forever'' || self.matches(''^([0-9]{1,5}d|(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h)))(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h))*$'')
                    && (timestamp(self.contains(''d'') ? int(self.substring(0, self.indexOf(''d'')))
                    * 86400 : 0) + duration(''0s'' + self.substring(self.indexOf(''d'')
                    + 1))) >= timestamp(1)'
                - message: 'holdFor may be extended, but not shortened: to release
                    now, delete the object'
                  rule: 'self.lowerAscii() == ''forever'' || oldSelf.lowerAscii()
                    != ''forever'' && (timestamp(self.contains(''d'') ? int(self.substring(0,
                    self.indexOf(''d''))) * 86400 : 0) + duration(''0s'' + self.substring(self.indexOf(''d'')
                    + 1))) >= (timestamp(oldSelf.contains(''d'') ? int(oldSelf.substring(0,
                    oldSelf.indexOf(''d''))) * 86400 : 0) + duration(''0s'' + oldSelf.substring(oldSelf.indexOf(''d'')
                    + 1)))'
              holder:
                description: Takes the lock under this name, once. Immutable.
                maxLength: 253
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: holder must have 1 to 253 bytes, and no control character
                  rule: size(bytes(self)) <= 253 && self.matches(r'^\P{Cc}+$')
              key:
                description: Objects with the same backend and key are the same lock.
                  By default it is the object's name. Immutable.
                maxLength: 448
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: key must have 1 to 448 bytes, and no control character
                  rule: size(bytes(self)) <= 448 && self.matches(r'^\P{Cc}+$')
              leaseDuration:
                default: 15s
                description: 'How long a holder keeps the lock after its last renewal:
                  at least `1s`, and at most the backend''s limit. An edit never shortens
                  a lease already promised.'
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: leaseDuration must be a duration from 1s to 1h, such as
                    15s or 1m30s
                  rule: self.matches('^(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h))+$')
                    && duration(self) >= duration('1s') && duration(self) <= duration('1h')
              mode:
                default: Exclusive
                description: 'With `holder`: `Shared` holds beside other shared holders.
                  Immutable.'
                enum:
                - Exclusive
                - Shared
                type: string
              permits:
                default: 1
                description: How many may hold at once. Above 1, the lock is a semaphore.
                format: int32
                maximum: 2147483647
                minimum: 1
                type: integer
              podSelector:
                description: Elects the holder among these pods. It must not be empty,
                  and excludes `holder`.
                nullable: true
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements.
                      The requirements are ANDed.
                    items:
                      description: A label selector requirement is a selector that
                        contains values, a key, and an operator that relates the key
                        and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies
                            to.
                          type: string
                        operator:
                          description: operator represents a key's relationship to
                            a set of values. Valid operators are In, NotIn, Exists
                            and DoesNotExist.
                          type: string
                        values:
                          description: values is an array of string values. If the
                            operator is In or NotIn, the values array must be non-empty.
                            If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic
                            merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: matchLabels is a map of {key,value} pairs. A single
                      {key,value} in the matchLabels map is equivalent to an element
                      of matchExpressions, whose key field is "key", the operator
                      is "In", and the values array contains only "value". The requirements
                      are ANDed.
                    type: object
                type: object
                x-kubernetes-validations:
                - message: podSelector must not be empty
                  rule: has(self.matchLabels) && size(self.matchLabels) > 0 || has(self.matchExpressions)
                    && size(self.matchExpressions) > 0
                - message: podSelector.matchExpressions needs the operator In or NotIn
                    with values, or Exists or DoesNotExist without
                  rule: '!has(self.matchExpressions) || self.matchExpressions.all(e,
                    has(e.values) && size(e.values) > 0 ? e.operator in [''In'', ''NotIn'']
                    : e.operator in [''Exists'', ''DoesNotExist''])'
              preemptAfter:
                description: Once a candidate or a claim has waited this long with
                  a higher priority than a holder, that holder is asked to stop. From
                  `1s` to `1h`. Without it, a healthy holder keeps the lock. A `holder`
                  lock may preempt others, and is never preempted. It excludes `shards`.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: preemptAfter must be a duration from 1s to 1h, such as
                    15s or 1m30s
                  rule: self.matches('^(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h))+$')
                    && duration(self) >= duration('1s') && duration(self) <= duration('1h')
              serviceAccountNames:
                description: The ServiceAccounts that may claim through the API. By
                  default, all in the namespace may.
                items:
                  type: string
                minItems: 1
                nullable: true
                type: array
              shards:
                description: 'With `podSelector`: makes this many exclusive locks,
                  from 1 to 1024, and spreads them evenly over the pods. Each is the
                  key with its number, from 0, as the tag.'
                format: int32
                maximum: 1024
                minimum: 1
                nullable: true
                type: integer
            type: object
            x-kubernetes-validations:
            - fieldPath: .podSelector
              message: 'podSelector and holder exclude each other: remove one'
              rule: '!has(self.podSelector) || !has(self.holder)'
            - fieldPath: .holdFor
              message: 'holdFor is required with holder: give a duration such as 30m,
                or forever'
              rule: '!has(self.holder) || has(self.holdFor)'
            - fieldPath: .holdFor
              message: holdFor needs holder
              rule: has(self.holder) || !has(self.holdFor)
            - fieldPath: .mode
              message: mode Shared needs holder; a claim through the API gives its
                own mode
              rule: has(self.holder) || !has(self.mode) || self.mode == 'Exclusive'
            - fieldPath: .shards
              message: 'shards and holder exclude each other: remove one'
              rule: '!has(self.shards) || !has(self.holder)'
            - fieldPath: .shards
              message: shards needs podSelector
              rule: '!has(self.shards) || has(self.podSelector)'
            - fieldPath: .shards
              message: 'shards and permits above 1 exclude each other: each shard
                has one holder'
              rule: '!has(self.shards) || !has(self.permits) || self.permits == 1'
            - fieldPath: .preemptAfter
              message: 'preemptAfter and shards exclude each other: shards are spread
                evenly, and not by priority'
              rule: '!has(self.preemptAfter) || !has(self.shards)'
            - fieldPath: .backendRef
              message: 'backendRef is immutable: delete the object and create it again'
              rule: has(self.backendRef) == has(oldSelf.backendRef) && (!has(self.backendRef)
                || self.backendRef == oldSelf.backendRef)
            - fieldPath: .key
              message: 'key is immutable: delete the object and create it again'
              rule: has(self.key) == has(oldSelf.key) && (!has(self.key) || self.key
                == oldSelf.key)
            - fieldPath: .holder
              message: 'holder is immutable: delete the object and create it again'
              rule: has(self.holder) == has(oldSelf.holder) && (!has(self.holder)
                || self.holder == oldSelf.holder)
            - fieldPath: .mode
              message: 'mode is immutable: delete the object and create it again'
              rule: has(self.mode) == has(oldSelf.mode) && (!has(self.mode) || self.mode
                == oldSelf.mode)
          status:
            description: What the operator last saw. Renewals and tagged claims do
              not change it.
            nullable: true
            properties:
              backend:
                description: The LockBackend's name, or `kubernetes` for the built-in
                  backend.
                nullable: true
                type: string
              conditions:
                description: '`Ready`: the spec is usable and the backend answers.
                  `Acquired`: with `holder` or `podSelector`, this object holds the
                  lock; otherwise, someone does.'
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition
                        transitioned from one status to another. This should be when
                        the underlying condition changed.  If that is not known, then
                        using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating
                        details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation
                        that the condition was set based upon. For instance, if .metadata.generation
                        is currently 12, but the .status.conditions[x].observedGeneration
                        is 9, the condition is out of date with respect to the current
                        state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating
                        the reason for the condition's last transition. Producers
                        of specific condition types may define expected values and
                        meanings for this field, and whether the values are considered
                        a guaranteed API. The value should be a CamelCase string.
                        This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              fencingToken:
                description: This object's own fencing token, while `Acquired` is
                  true for its `holder` or its one pod.
                format: int64
                nullable: true
                type: integer
              holders:
                description: Who holds the lock.
                items:
                  description: One holder.
                  properties:
                    cluster:
                      description: The cluster whose operator made the claim.
                      nullable: true
                      type: string
                    fencingToken:
                      description: For an exclusive holder, it is above that of every
                        earlier holder of the key.
                      format: int64
                      type: integer
                    mode:
                      description: Whether it holds alone, or beside other shared
                        holders.
                      enum:
                      - Exclusive
                      - Shared
                      type: string
                    name:
                      description: The pod's name, or the name that the holder gave.
                      type: string
                    since:
                      description: When the lock was granted.
                      format: date-time
                      type: string
                    slot:
                      description: With `permits` above 1, a number from 0 that no
                        other holder has.
                      format: int64
                      nullable: true
                      type: integer
                  required:
                  - fencingToken
                  - mode
                  - name
                  - since
                  type: object
                type: array
              key:
                description: The key, as the backend has it.
                nullable: true
                type: string
              observedGeneration:
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              position:
                description: This object's place in the queue, from 1, while its `holder`
                  waits.
                format: int64
                nullable: true
                type: integer
              shards:
                description: 'With `shards`: how they are spread. The tokens are on
                  the pods.'
                nullable: true
                properties:
                  byPod:
                    additionalProperties:
                      format: int64
                      type: integer
                    description: How many shards each pod is marked for. At most 256
                      pods are listed.
                    type: object
                  held:
                    description: How many of them a pod of this object is marked for.
                    format: int64
                    type: integer
                  total:
                    description: How many shards the operator serves. It is below
                      `spec.shards` if the namespace's limit on locks has no room
                      for more.
                    format: int64
                    type: integer
                required:
                - held
                - total
                type: object
              state:
                description: The reason of the `Acquired` condition, such as `Acquired`,
                  `Waiting` or `Expired`. It is absent in place of `Free`, since tags
                  may be held.
                nullable: true
                type: string
              transitions:
                default: 0
                description: How often it has got a new holder.
                format: int64
                type: integer
              waiters:
                default: 0
                description: How many wait for it.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: DistributedLock
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: dlock/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  labels:
    app.kubernetes.io/instance: dlock
    app.kubernetes.io/name: dlock
    app.kubernetes.io/version: 0.1.0
  name: lockbackends.dlock.dev
spec:
  group: dlock.dev
  names:
    kind: LockBackend
    plural: lockbackends
    singular: lockbackend
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.serverVersion
      name: Server
      type: string
    - jsonPath: .status.pausedUntil
      name: Paused until
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'Storage for locks: PostgreSQL, MySQL, Redis, ZooKeeper or Kubernetes
          Leases.'
        properties:
          spec:
            description: Where the storage is, and who may use it.
            properties:
              compatibility:
                description: 'Also excludes programs that lock this other way. It
                  needs `keyScope: Shared`.'
                enum:
                - LockTable
                - ShedLock
                - SetNX
                - Curator
                - ClientGo
                - null
                nullable: true
                type: string
              keyScope:
                default: Namespace
                description: With `Namespace`, keys are `<namespace>/<key>`. `Shared`
                  uses them as written.
                enum:
                - Namespace
                - Shared
                type: string
              maxLeaseDuration:
                default: 30s
                description: The longest lease, which is also how long new grants
                  pause after the backend may have lost writes. It is kept in the
                  backend, and binds every client. On Redis it is at most `30s`.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: maxLeaseDuration must be a duration from 1s to 1h, such
                    as 15s or 1m30s
                  rule: self.matches('^(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h))+$')
                    && duration(self) >= duration('1s') && duration(self) <= duration('1h')
              namespaceSelector:
                description: The namespaces whose locks may use this backend; `{}`
                  is all of them.
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements.
                      The requirements are ANDed.
                    items:
                      description: A label selector requirement is a selector that
                        contains values, a key, and an operator that relates the key
                        and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies
                            to.
                          type: string
                        operator:
                          description: operator represents a key's relationship to
                            a set of values. Valid operators are In, NotIn, Exists
                            and DoesNotExist.
                          type: string
                        values:
                          description: values is an array of string values. If the
                            operator is In or NotIn, the values array must be non-empty.
                            If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic
                            merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: matchLabels is a map of {key,value} pairs. A single
                      {key,value} in the matchLabels map is equivalent to an element
                      of matchExpressions, whose key field is "key", the operator
                      is "In", and the values array contains only "value". The requirements
                      are ANDed.
                    type: object
                type: object
                x-kubernetes-validations:
                - message: namespaceSelector.matchExpressions needs the operator In
                    or NotIn with values, or Exists or DoesNotExist without
                  rule: '!has(self.matchExpressions) || self.matchExpressions.all(e,
                    has(e.values) && size(e.values) > 0 ? e.operator in [''In'', ''NotIn'']
                    : e.operator in [''Exists'', ''DoesNotExist''])'
              secretRef:
                description: A Secret in the operator's namespace that holds the URL.
                  A change to it drops no lock.
                nullable: true
                properties:
                  key:
                    default: url
                    description: The key whose value is the URL.
                    maxLength: 253
                    minLength: 1
                    type: string
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              table:
                description: 'The table of those programs, for `LockTable` and `ShedLock`.
                  Where its times have no zone, add theirs: `lock?zone=UTC`.'
                maxLength: 255
                minLength: 1
                nullable: true
                type: string
              tls:
                description: Turns TLS on, with these certificates in place of the
                  system's roots.
                nullable: true
                properties:
                  secretRef:
                    description: A Secret in the operator's namespace with `ca.crt`,
                      and optionally `tls.crt` and `tls.key`.
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                required:
                - secretRef
                type: object
              url:
                description: '`postgres://`, `mysql://`, `redis://`, `rediss://`,
                  `redis+sentinel://`, `redis+cluster://`, `zk://h1,h2/root` or `kubernetes`.
                  A URL with a password belongs in `secretRef`.'
                nullable: true
                type: string
            required:
            - namespaceSelector
            type: object
            x-kubernetes-validations:
            - fieldPath: .url
              message: 'url or secretRef: give just one'
              rule: has(self.url) != has(self.secretRef)
            - fieldPath: .keyScope
              message: keyScope must be Shared with compatibility, because other programs
                know no namespaces
              rule: '!has(self.compatibility) || self.keyScope == ''Shared'''
            - fieldPath: .table
              message: table needs compatibility LockTable or ShedLock
              rule: '!has(self.table) || has(self.compatibility) && self.compatibility
                in [''LockTable'', ''ShedLock'']'
          status:
            description: What the operator last saw.
            nullable: true
            properties:
              conditions:
                description: '`Ready`: the spec is usable and the backend answers.'
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition
                        transitioned from one status to another. This should be when
                        the underlying condition changed.  If that is not known, then
                        using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating
                        details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation
                        that the condition was set based upon. For instance, if .metadata.generation
                        is currently 12, but the .status.conditions[x].observedGeneration
                        is 9, the condition is out of date with respect to the current
                        state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating
                        the reason for the condition's last transition. Producers
                        of specific condition types may define expected values and
                        meanings for this field, and whether the values are considered
                        a guaranteed API. The value should be a CamelCase string.
                        This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              pausedUntil:
                description: 'No new grant is made until then: the backend may have
                  lost writes, or was moved to other storage.'
                format: date-time
                nullable: true
                type: string
              reachable:
                default: false
                description: Whether the server answers, and accepts the operator.
                type: boolean
              serverVersion:
                description: The server's product and version.
                nullable: true
                type: string
              warnings:
                description: What an administrator should know, such as a set-up that
                  hides a deposed primary.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: LockBackend
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}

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
  # To answer `dlock revoke`, which asks in an annotation.
  - apiGroups: [dlock.dev]
    resources: [distributedlocks]
    verbs: [patch]
  - apiGroups: [dlock.dev]
    resources: [distributedlocks/status, lockbackends/status]
    verbs: [get, patch, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # A holder's label, annotation and condition are one write to its status.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # The built-in backend keeps each lock in a Lease in the lock's namespace.
  # The Leases in kube-node-lease show when an elected pod's node has gone silent.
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
  # The containers that the webhook adds must fit them.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # With the keys that sign tokens, holders can renew while the API server is away.
  - nonResourceURLs: [/.well-known/openid-configuration, /openid/v1/jwks]
    verbs: [get]
  # Pods read the CA from it. Server-side apply names the object, even to create it.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [dlock-ca]
    verbs: [create, patch]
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
  # One for each LockBackend records which storage the replicas use.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update, delete]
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
  type: ClusterIP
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
  # All successors start together, which keeps the time with two releases short.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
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
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "example.invalid/dlock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --listen=0.0.0.0:8443
            - --metrics-listen=0.0.0.0:8080
            - --shutdown-delay=5s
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
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/instance: dlock
                  app.kubernetes.io/name: dlock
              topologyKey: kubernetes.io/hostname
            weight: 100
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
  annotations:
    # AKS would otherwise edit the namespaceSelector, which conflicts with server-side apply.
    admissions.enforcer/disabled: "true"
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
        operations: [CREATE, UPDATE]
        scope: Namespaced
    # The one update that matters adds the label too late. An outage must block no other.
    matchConditions:
      - name: gains-the-label
        expression: >-
          request.operation == 'CREATE' || !has(oldObject.metadata.labels) ||
          !('dlock.dev/inject' in oldObject.metadata.labels)
    objectSelector:
      matchExpressions:
        - {key: dlock.dev/inject, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["dlock-system"]}

---
# Source: dlock/templates/flow-schema.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: dlock.dlock-system
  labels:
    app.kubernetes.io/name: dlock
    app.kubernetes.io/instance: "dlock"
    app.kubernetes.io/version: "0.1.0"
spec:
  # Not leader-election, where busy locks could crowd out the control plane's own elections.
  priorityLevelConfiguration: {name: workload-high}
  # Ahead of the schema for all ServiceAccounts, which has 9000.
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: dlock
            namespace: "dlock-system"
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: ["*"]
          clusterScope: true
