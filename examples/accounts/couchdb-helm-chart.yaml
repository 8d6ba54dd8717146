# The official CouchDB Helm chart, installed in this namespace as the release "db". It names its
# Service RELEASE-svc-couchdb and its Secret RELEASE-couchdb.
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: main
spec:
  url: http://db-svc-couchdb:5984
  auth:
    basic:
      secretRef: {name: db-couchdb}
      usernameKey: adminUsername
      passwordKey: adminPassword
