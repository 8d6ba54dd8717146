# IBM Cloudant with an IAM API key that has the Manager role:
#
#   kubectl create secret generic cloudant --from-literal=apikey=...
#
# Timebox keeps within the instance's database cap and a fifth of its throughput.
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: main
spec:
  url: https://my-instance.cloudantnosqldb.appdomain.cloud
  auth:
    iam:
      secretRef: {name: cloudant}
