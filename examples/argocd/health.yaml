# Teaches Argo CD when Timebox's resources are healthy:
#
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file examples/argocd/health.yaml
data:
  resource.customizations.health.timebox.dev_CouchAccount: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for the Timebox operator" }
    end
    if obj.spec.suspend then
      return { status = "Suspended", message = "spec.suspend is true" }
    end

    local conditions = { Ready = {}, Reconciling = {}, Stalled = {} }
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    if conditions.Stalled.status == "True" then
      return { status = "Degraded", message = conditions.Stalled.message }
    end
    if conditions.Reconciling.status == "True" then
      return { status = "Progressing", message = conditions.Reconciling.message }
    end
    if conditions.Ready.status == "True" then
      return { status = "Healthy", message = conditions.Ready.message }
    end
    return { status = "Degraded", message = conditions.Ready.message }
  resource.customizations.health.timebox.dev_TimeBoxedCollection: *health
  resource.customizations.health.timebox.dev_TimeBoxRestore: *health
