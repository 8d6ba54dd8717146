apiVersion: v2
name: timebox
description: Rotates, archives and restores time-boxed CouchDB and Cloudant databases
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [couchdb, cloudant, operator, retention, archive]
