# A database a month: orders_2027_01, orders_2027_02 and so on. The bucket's Secret:
#
#   kubectl create secret generic archive \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: orders
spec:
  accountRef: {name: main}
  period: Month
  retention:
    # Finished months, besides the current one. Older ones are archived, verified and deleted.
    keep: 12
    # An expired month must go this long without a write first.
    gracePeriod: 24h
  archive:
    s3:
      endpoint: http://minio:9000
      bucket: archive
      secretRef: {name: archive}
