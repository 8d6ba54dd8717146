# Archives to MinIO, or another S3 store of your own, over HTTPS.
#
#   kubectl create secret generic minio \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: orders
spec:
  accountRef: {name: main}
  period: Month
  retention:
    keep: 12
  archive:
    s3:
      endpoint: https://minio.storage:9000
      bucket: shop-archive
      secretRef: {name: minio}
      # Holds ca.crt. Leave it out for a public authority.
      caSecretRef: {name: minio-tls}
