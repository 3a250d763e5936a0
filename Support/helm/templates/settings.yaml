apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "mq.labels" . | nindent 4 }}
data:
  mq.toml: {{ include "mq.settings" . | toJson }}
