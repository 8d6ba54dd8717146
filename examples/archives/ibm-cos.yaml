# Archives to IBM Cloud Object Storage. Create a service credential with {"HMAC": true}, and
# store its cos_hmac_keys:
#
#   kubectl create secret generic cos \
#     --from-literal=AWS_ACCESS_KEY_ID=ACCESS_KEY_ID --from-literal=AWS_SECRET_ACCESS_KEY=SECRET_ACCESS_KEY
#
# If the bucket has an archive rule, give it some days: Timebox reads back what it has written.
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
      endpoint: https://s3.direct.eu-de.cloud-object-storage.appdomain.cloud
      region: eu-de
      bucket: shop-archive
      secretRef: {name: cos}
