# Takes over databases that a script has been making, named sales-2026-01, sales-2026-02...
# Preview it first:  timebox plan -f examples/take-over.yaml --url "$COUCH_URL"
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: sales
spec:
  accountRef: {name: main}
  period: Month
  timeZone: Europe/Berlin
  nameFormat: "{prefix}-{YYYY}-{MM}"
  # Without this, databases that Timebox did not create are listed as Unmanaged and left alone.
  adoptExisting: true
  retention:
    keep: 24
    # Status shows what would retire. Remove this line once you agree.
    paused: true
    # Never sealed or deleted, whatever its age.
    holds: [sales-2023-12]
  archive:
    s3:
      endpoint: http://minio:9000
      bucket: archive
      secretRef: {name: archive}
