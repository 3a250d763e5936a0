{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "mq.labels" . | nindent 4 }}
spec:
  # A shard has three replicas, however many nodes there are.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "mq.selector" . | nindent 6 }}
{{- end }}
