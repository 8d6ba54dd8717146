# Archives to Amazon S3 with the operator's own IAM role. Install the chart with:
#
#   --set 'identity.namespaces={THIS-NAMESPACE}'
#   --set 'serviceAccount.annotations.eks\.amazonaws\.com/role-arn=arn:aws:iam::ACCOUNT:role/timebox'
#
# To use an access key instead, add a secretRef as in minio.yaml.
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
      bucket: shop-archive
      prefix: couchdb
      region: eu-west-1
      storageClass: STANDARD_IA
