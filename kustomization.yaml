# Installs the operator without Helm: kubectl apply --server-side -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds/couchaccounts.timebox.dev.yaml
  - crds/timeboxedcollections.timebox.dev.yaml
  - crds/timeboxrestores.timebox.dev.yaml
  - charts/plain/namespace.yaml
  - charts/plain/operator.yaml
