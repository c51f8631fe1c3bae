# Health checks for Argo CD. Merge them into its ConfigMap:
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file config/argocd/argocd-cm.yaml
#
# Only `Ready` counts. A lock that nobody holds is healthy, or a sync would wait for pods that it
# has yet to create.
data:
  resource.customizations.health.dlock.dev_DistributedLock: &health |
    local status = obj.status or {}
    for _, condition in ipairs(status.conditions or {}) do
      local observed = condition.observedGeneration or status.observedGeneration
      if condition.type == "Ready" and observed == obj.metadata.generation then
        local health = {True = "Healthy", False = "Degraded"}
        return {status = health[condition.status] or "Progressing", message = condition.message}
      end
    end
    return {status = "Progressing", message = "Waiting for the dlock operator"}
  resource.customizations.health.dlock.dev_LockBackend: *health
