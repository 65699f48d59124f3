# Teaches Argo CD an InferencePool's health:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file examples/argocd-health.yaml
data:
  resource.customizations.health.serving.baton.dev_InferencePool: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has not seen this spec yet"}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions) do
      conditions[condition.type] = condition
    end
    local ready, progressing = conditions.Ready, conditions.Progressing
    if progressing.status == "True" then
      return {status = "Progressing", message = progressing.message}
    elseif progressing.reason ~= "Complete" then
      return {status = "Degraded", message = progressing.message}
    elseif conditions.Degraded and conditions.Degraded.status == "True" then
      return {status = "Degraded", message = conditions.Degraded.message}
    elseif ready.reason == "ScaledToZero" then
      return {status = "Suspended", message = ready.message}
    end
    return {status = "Healthy", message = ready.message}
