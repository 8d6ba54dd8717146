{{- define "timebox.rules" -}}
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
{{- end }}

{{- define "timebox.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "timebox.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
rules:
  # Elect a leader.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "timebox.name" . }}
{{ include "timebox.subjects" . }}

{{- /* A Role in each chosen namespace, or else one ClusterRole. */}}
{{- $kind := ternary "ClusterRole" "Role" (empty .Values.namespaces) }}
{{- range $namespace := .Values.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "timebox.qualifiedName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "timebox.labels" $ | nindent 4 }}
rules:
  {{- include "timebox.rules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "timebox.qualifiedName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "timebox.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "timebox.qualifiedName" $ }}
{{ include "timebox.subjects" $ }}
{{- end }}

{{- if and .Values.rbac.aggregate (empty .Values.namespaces) }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "timebox.qualifiedName" $ }}:{{ $role }}
  labels:
    {{- include "timebox.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [timebox.dev]
    resources: [couchaccounts, timeboxedcollections, timeboxrestores]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
