# An application's account and collection. Flux reads their health from the standard conditions,
# so whatever has `dependsOn: [{name: shop-databases}]` starts once the current database exists.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: shop-databases
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: timebox}
  path: examples/quickstart
  targetNamespace: shop
  interval: 10m
  # Covers the first run, when the CRDs may not be there yet.
  retryInterval: 30s
  wait: true
  timeout: 3m
  # Safe: removing a Timebox resource deletes no database and no archive.
  prune: true
