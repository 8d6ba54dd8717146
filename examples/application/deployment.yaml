apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - name: shop
          image: docker.io/curlimages/curl:8.11.1
          command: [sh, -c, "while true; do sh /app/write-order.sh; sleep 10; done"]
          env:
            - {name: BOXES, value: /etc/orders}
            - {name: COUCH_SERVER, value: "http://couchdb:5984"}
            # A real application has a user of its own, named in the databases' _security.
            - name: COUCH_USER
              valueFrom: {secretKeyRef: {name: couchdb, key: username}}
            - name: COUCH_PASSWORD
              valueFrom: {secretKeyRef: {name: couchdb, key: password}}
          volumeMounts:
            - {name: app, mountPath: /app}
            # A whole volume: envFrom and subPath mounts never see a rotation.
            - {name: orders, mountPath: /etc/orders}
      volumes:
        - name: app
          configMap: {name: shop}
        - name: orders
          configMap: {name: orders-timebox}
