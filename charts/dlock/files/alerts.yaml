# A Prometheus rule file. It expects the operator to be scraped as job="dlock".
groups:
  - name: dlock
    rules:
      - alert: DlockDown
        expr: absent(up{job="dlock"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No dlock replica answers.
          description: Work under the operator's locks stops, and labelled pods are refused. Look at the operator's pods.
      - alert: DlockNoReconciler
        expr: max(dlock_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No dlock replica reconciles.
          description: Elected pods do not fail over. Check that the operator reaches the API server.
      - alert: DlockNoStandby
        expr: count(up{job="dlock"} == 1) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only one dlock replica answers.
          description: Losing it would lose locks. Look at the operator's pods.
      - alert: DlockBackendDown
        expr: min by (backend) (dlock_backend_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The backend {{ $labels.backend }} is not ready.
          description: Run `kubectl describe lockbackend {{ $labels.backend }}` for the cause.
      - alert: DlockBackendPaused
        expr: max by (backend) (dlock_backend_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.backend }} makes no new grants.
          description: It pauses after a move, or after it may have lost writes. Check whether it keeps restarting or failing over.
      - alert: DlockBackendErrors
        expr: sum by (backend, kind) (rate(dlock_backend_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests to the backend {{ $labels.backend }} keep failing ({{ $labels.kind }}).
          description: Run `kubectl get dlock --all-namespaces`, and read the operator's log.
      - alert: DlockLocksNotReady
        expr: sum by (backend) (dlock_locks{ready="false"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} locks on the backend {{ $labels.backend }} are not ready."
          description: Run `kubectl get dlock --all-namespaces`. Each one's Ready condition says what to do.
      - alert: DlockLocksLost
        expr: sum by (backend) (increase(dlock_losses_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A holder on the backend {{ $labels.backend }} lost its lock.
          description: It was revoked or not renewed in time, or the backend lost it. The lock's Events say which.
      - alert: DlockRenewalsLate
        expr: sum by (backend) (increase(dlock_renewal_margin_seconds_bucket{le="0.5"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A lease on the backend {{ $labels.backend }} was renewed with under half a second left.
          description: Look at the backend's latency and the holder's CPU limit, or lengthen the lease.
