#!/bin/sh
# Writes one order to the database of the moment. BOXES is the mounted ConfigMap orders-timebox.
set -eu

# The kubelet replaces ..data in one step, so reading through it gives one version of all keys.
cd -P "$BOXES/..data"
database=$(cat current)

# A mounted ConfigMap can lag by a minute or two. `next` exists already, so switch to it on time.
now=$(date -u +%Y%m%d%H%M%S)
if [ -s next ] && [ "$now" -ge "$(tr -dc 0-9 <rotatesAt)" ]; then
  database=$(cat next)
fi

curl --silent --show-error --fail --user "$COUCH_USER:$COUCH_PASSWORD" \
  --header 'Content-Type: application/json' --data '{"type": "order"}' "$COUCH_SERVER/${database:?}"
