# The operator, from your copy of this repository, and an application that uses it.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: timebox
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/timebox.git
    targetRevision: main
    path: charts/timebox
    helm:
      valuesObject:
        image:
          repository: registry.example.com/timebox
        replicas: 2
  destination:
    server: https://kubernetes.default.svc
    namespace: timebox-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: shop
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/timebox.git
    targetRevision: main
    path: examples/quickstart
  destination:
    server: https://kubernetes.default.svc
    namespace: shop
  syncPolicy:
    # Pruning is safe: removing a Timebox resource deletes no database and no archive.
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, SkipDryRunOnMissingResource=true]
    # Covers the first sync, when the CRDs may not be there yet.
    retry: {limit: 5}
