---
# Source: timebox/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: timebox
  namespace: "timebox-system"
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: timebox-system:timebox
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
rules:
  # Read the specs and report on them. The operator never writes a spec.
  - apiGroups: [timebox.dev]
    resources: [couchaccounts, timeboxedcollections, timeboxrestores]
    verbs: [get, list, watch]
  - apiGroups: [timebox.dev]
    resources: [couchaccounts/status, timeboxedcollections/status, timeboxrestores/status]
    verbs: [patch]
  # Fetch the Secrets that a spec names, and watch metadata to notice when they change.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
  # Read design documents, and publish each collection's current database.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: timebox-system:timebox:edit
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [timebox.dev]
    resources: [couchaccounts, timeboxedcollections, timeboxrestores]
    verbs: [create, update, patch, delete, deletecollection]
---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: timebox-system:timebox:view
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [timebox.dev]
    resources: [couchaccounts, timeboxedcollections, timeboxrestores]
    verbs: [get, list, watch]

---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: timebox-system:timebox
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: timebox-system:timebox
subjects:
  - kind: ServiceAccount
    name: timebox
    namespace: "timebox-system"
---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: timebox
  namespace: "timebox-system"
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
rules:
  # Elect a leader.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
# Source: timebox/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: timebox
  namespace: "timebox-system"
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: timebox
subjects:
  - kind: ServiceAccount
    name: timebox
    namespace: "timebox-system"
---
# Source: timebox/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: timebox
  namespace: "timebox-system"
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
  ports:
    - {name: http, port: 8080, targetPort: http}

---
# Source: timebox/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: timebox
  namespace: "timebox-system"
  labels:
    app.kubernetes.io/name: timebox
    app.kubernetes.io/instance: "timebox"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: timebox
      app.kubernetes.io/instance: "timebox"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: timebox
        app.kubernetes.io/name: timebox
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: timebox
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: timebox
          image: "localhost/timebox:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --instance=timebox
            - --listen=0.0.0.0:8080
            - --resync=45s
            - --request-timeout=60s
            - --log-format=json
          env:
            - name: RUST_LOG
              value: warn,timebox=info
            - name: TMPDIR
              value: /tmp
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: scratch
          emptyDir:
            sizeLimit: 10Gi
