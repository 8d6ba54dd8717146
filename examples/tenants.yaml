# The platform team holds the admin password, and lets the billing team manage invoices_* only.
apiVersion: timebox.dev/v1alpha1
kind: CouchAccount
metadata:
  name: shared
  namespace: platform
spec:
  url: http://couchdb.platform:5984
  auth:
    basic:
      secretRef: {name: couchdb}
  budget:
    maxDatabases: 200
  tenants:
    - namespace: billing
      prefixes: [invoices]
---
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: invoices
  namespace: billing
spec:
  accountRef: {name: shared, namespace: platform}
  period: Quarter
  database:
    security:
      members: {roles: [billing]}
  retention:
    keep: 8
  archive:
    s3:
      bucket: billing-archive
      region: eu-west-1
      # In the billing namespace: a tenant brings its own bucket.
      secretRef: {name: archive}
