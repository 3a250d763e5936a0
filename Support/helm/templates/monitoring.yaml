{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (include "mq.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
spec:
  # That label is "mq", which is the job that the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "mq.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      scheme: {{ include "mq.scheme" . }}
      tlsConfig: {{ toJson .Values.monitoring.tlsConfig }}
      authorization:
        credentials:
          name: {{ required "give monitoring.keySecret" .Values.monitoring.keySecret | quote }}
          key: key
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (include "mq.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
spec: {{- .Files.Get "files/prometheus-rules.yml" | nindent 2 }}
{{- end }}
