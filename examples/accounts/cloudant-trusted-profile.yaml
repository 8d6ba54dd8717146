# IBM Cloudant without a stored key, from a cluster on IBM Cloud. Install the chart with:
#
#   --set identity.ibmTrustedProfile=true --set 'identity.namespaces={THIS-NAMESPACE}'
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: main
spec:
  url: https://my-instance.cloudantnosqldb.appdomain.cloud
  auth:
    trustedProfile:
      profileId: Profile-00000000-0000-0000-0000-000000000000
