# One CouchDB server or cluster. Its Secret holds an admin's credentials:
#
#   kubectl create secret generic couchdb --from-literal=username=admin --from-literal=password=...
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: main
spec:
  url: http://couchdb:5984
  auth:
    basic:
      secretRef: {name: couchdb}
  budget:
    # Counts every database on the server, whoever made it.
    maxDatabases: 50
