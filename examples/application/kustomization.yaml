# An application that follows the collection in ../quickstart from one month to the next:
#
#   kubectl apply -k examples/application
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
configMapGenerator:
  - name: shop
    files: [write-order.sh]
