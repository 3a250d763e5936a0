apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "mq.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "mq.selector" . | nindent 4 }}
  ports: {{- include "mq.clientPorts" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  labels: {{- include "mq.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The nodes have to find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {{- include "mq.selector" . | nindent 4 }}
  ports: {{- include "mq.clientPorts" . | nindent 4 }}
{{- if .Values.podServices.enabled }}
{{- range $n := until (int .Values.replicas) }}
{{- $pod := printf "%s-%d" $.Release.Name $n }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $pod }}
  labels: {{- include "mq.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.podServices.annotations | replace "$(POD_NAME)" $pod }}
spec:
  type: {{ $.Values.podServices.type }}
  selector:
    statefulset.kubernetes.io/pod-name: {{ $pod }}
  ports: {{- include "mq.clientPorts" $ | nindent 4 }}
{{- end }}
{{- end }}
