# CouchDB over HTTPS, with a certificate from your own authority.
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: main
spec:
  url: https://couchdb.shop:6984
  auth:
    basic:
      secretRef: {name: couchdb}
  tls:
    # Read from the key ca.crt, which is where cert-manager puts it.
    caSecretRef: {name: couchdb-tls}
