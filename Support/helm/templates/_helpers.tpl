{{- define "mq.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mq.labels" -}}
{{ include "mq.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What follows a pod's name in DNS. */}}
{{- define "mq.domain" -}}
{{ .Release.Name }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.cluster.domain }}
{{- end }}

{{- define "mq.clientPorts" -}}
- {name: api, port: 9101, targetPort: api}
{{- if .Values.kafka.enabled }}
- {name: kafka, port: 9092, targetPort: kafka}
{{- end }}
{{- if .Values.amqp.enabled }}
- {name: amqp, port: {{ include "mq.amqpPort" . }}, targetPort: amqp}
{{- end }}
{{- end }}

{{/* The port that AMQP's clients assume. */}}
{{- define "mq.amqpPort" -}}
{{ if .Values.tls.secret }}5671{{ else }}5672{{ end }}
{{- end }}

{{- define "mq.scheme" -}}
{{ if .Values.tls.secret }}https{{ else }}http{{ end }}
{{- end }}

{{/* Helm reads every number as a float, which `toToml` would write as 4.0. */}}
{{- define "mq.settings" -}}
{{- range $key, $value := .Values.settings }}
{{- if not (kindIs "map" $value) }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $key, $value := .Values.settings }}
{{- if kindIs "map" $value }}
{{ toToml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}
