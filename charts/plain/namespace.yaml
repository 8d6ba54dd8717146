apiVersion: v1
kind: Namespace
metadata:
  name: timebox-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
