{{- define "timebox.name" -}}
{{- $name := ternary .Release.Name (printf "%s-timebox" .Release.Name) (contains "timebox" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, which releases of one name must not share. */}}
{{- define "timebox.qualifiedName" -}}
{{ .Release.Namespace }}:{{ include "timebox.name" . }}
{{- end }}

{{- define "timebox.selector" -}}
app.kubernetes.io/name: timebox
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "timebox.labels" -}}
{{ include "timebox.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "timebox.metadata" -}}
name: {{ include "timebox.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "timebox.labels" . | nindent 2 }}
{{- end }}

{{- define "timebox.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "timebox.job" -}}
{{ .Release.Namespace }}/{{ include "timebox.name" . }}
{{- end }}
