apiVersion: v1
kind: Service
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "timebox.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}

{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "timebox.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "timebox.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      # A series' namespace is its resource's, not the operator's.
      honorLabels: true
      # The alerts tell releases apart by this.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "timebox.job" $ | quote }}}
{{- end }}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "timebox.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  {{- $job := printf "job=%q" (include "timebox.job" $) }}
  {{- $.Files.Get "files/alerts.yaml" | replace "job=\"timebox\"" $job | replace "docs/runbook.md" .runbookUrl | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (include "timebox.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
data:
  timebox.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
