# The operator, from your copy of this repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: timebox
  namespace: flux-system
spec:
  url: https://git.example.com/platform/timebox.git
  ref: {branch: main}
  interval: 10m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: timebox
  namespace: flux-system
spec:
  releaseName: timebox
  targetNamespace: timebox-system
  interval: 10m
  install: {createNamespace: true}
  chart:
    spec:
      chart: charts/timebox
      sourceRef: {kind: GitRepository, name: timebox}
  values:
    image:
      repository: registry.example.com/timebox
    replicas: 2
