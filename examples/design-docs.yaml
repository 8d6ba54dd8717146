# Keeps design documents in Git. Without designDocs, each box copies them from the one before.
apiVersion: v1
kind: ConfigMap
metadata:
  name: readings-design
data:
  meters.json: |
    {
      "views": {
        "kwh": {"map": "function (doc) { emit(doc.meter, doc.kwh); }", "reduce": "_sum"}
      }
    }
---
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: readings
spec:
  accountRef: {name: main}
  period: Day
  designDocs:
    configMapRef: {name: readings-design}
  retention:
    keep: 30
    # Readings older than that are of no use to anyone.
    action: DeleteWithoutArchive
