# Brings a deleted month back for a week. After that it retires as usual.
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxRestore
metadata:
  name: audit
spec:
  collectionRef: {name: orders}
  database: orders_2025_03
  ttl: 168h
