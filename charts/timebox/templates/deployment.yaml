apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "timebox.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "timebox.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "timebox.name" . }}
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: timebox
          image: {{ include "timebox.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --instance={{ .Values.instance }}
            - --listen={{ .Values.listenAddress }}:8080
            - --resync={{ .Values.resync }}
            - --request-timeout={{ .Values.requestTimeout }}
            - --log-format={{ .Values.log.format }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.identity.namespaces }}
            - --identity-namespaces={{ . }}
            {{- end }}
            {{- if .Values.log.traceHttp }}
            - --trace-http
            {{- end }}
          env:
            - name: RUST_LOG
              value: {{ ternary "error" "warn" (eq .Values.log.level "error") }},timebox={{ .Values.log.level }}
            - name: TMPDIR
              value: /tmp
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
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
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: scratch
              mountPath: /tmp
            {{- if .Values.identity.ibmTrustedProfile }}
            - name: iam-token
              mountPath: /var/run/secrets/tokens
              readOnly: true
            {{- end }}
      volumes:
        - name: scratch
          {{- toYaml .Values.scratch | nindent 10 }}
        {{- if .Values.identity.ibmTrustedProfile }}
        - name: iam-token
          projected:
            sources:
              - serviceAccountToken: {path: sa-token, audience: iam, expirationSeconds: 3600}
        {{- end }}
      {{- if gt (int .Values.replicas) 1 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "timebox.selector" . | nindent 14 }}
      {{- end }}
      {{- range $key, $value := pick .Values "affinity" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "timebox.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "timebox.selector" . | nindent 6 }}
{{- end }}
