{{- $replicas := int .Values.replicas }}
{{- $isCluster := gt $replicas 1 }}
{{- $hasZones := and $isCluster .Values.cluster.zones }}
{{- $knowsZone := semverCompare ">=1.35.0-0" .Capabilities.KubeVersion.Version }}
{{- $domain := include "mq.domain" . }}
{{- if or (lt $replicas 1) (eq $replicas 2) }}
{{- fail "replicas must be 1, or at least 3" }}
{{- end }}
{{- if not (or .Values.tls.secret .Values.tls.allowPlain) }}
{{- fail "give tls.secret, or accept with tls.allowPlain that keys cross the network unencrypted" }}
{{- end }}
{{- if and $hasZones (gt $replicas 3) (not $knowsZone) }}
{{- fail "before Kubernetes 1.35 a pod can't learn its zone, so one zone could get most of a shard's replicas; to accept that, set cluster.zones to false" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "mq.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-nodes
  replicas: {{ $replicas }}
  # No node is ready until the first three run.
  podManagementPolicy: Parallel
  # A restarted node gets this long to catch up before the next is stopped.
  minReadySeconds: 15
  selector:
    matchLabels: {{- include "mq.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mq.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "mq.settings" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      # A service named mq would add variables that start with MQ_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if $isCluster }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "mq.selector" . | nindent 18 }}
      {{- end }}
      {{- if $hasZones }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {{- include "mq.selector" . | nindent 14 }}
      {{- end }}
      containers:
        - name: mq
          image: "{{ required "give image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/mq/settings/mq.toml
            - --data-dir=/var/lib/mq/data
            - --node-id=$(POD_NAME)
            - --listen=0.0.0.0:9101
            - --auth-mode=api-key
            - --admin-key-file=/etc/mq/admin/key
            - --metrics-exposure=http
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/mq/tls/tls.crt
            - --tls-key=/etc/mq/tls/tls.key
            {{- else }}
            - --allow-plain-http
            {{- end }}
            {{- if .Values.kafka.enabled }}
            - --kafka-listen=0.0.0.0:9092
            - {{ printf "--kafka-advertise=%s" (.Values.kafka.advertise | default (printf "$(POD_NAME).%s:9092" $domain)) | quote }}
            {{- end }}
            {{- if .Values.amqp.enabled }}
            - --amqp-listen=0.0.0.0:{{ include "mq.amqpPort" . }}
            {{- end }}
            {{- if $isCluster }}
            - --cluster-listen=0.0.0.0:9111
            - --cluster-advertise=$(POD_NAME).{{ $domain }}:9111
            # The others join the first three, so adding nodes restarts none.
            - --peers={{ range $n := until 3 }}{{ if $n }},{{ end }}{{ $.Release.Name }}-{{ $n }}.{{ $domain }}:9111{{ end }}
            - --cluster-cert=/etc/mq/cluster/tls.crt
            - --cluster-key=/etc/mq/cluster/tls.key
            - --cluster-ca=/etc/mq/cluster/ca.crt
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if and $hasZones $knowsZone }}
            - name: MQ_RACK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: api, containerPort: 9101}
            {{- if .Values.kafka.enabled }}
            - {name: kafka, containerPort: 9092}
            {{- end }}
            {{- if .Values.amqp.enabled }}
            - {name: amqp, containerPort: {{ include "mq.amqpPort" . }}}
            {{- end }}
            {{- if $isCluster }}
            - {name: cluster, containerPort: 9111}
            {{- end }}
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ include "mq.scheme" . | upper }}}
            periodSeconds: 2
            timeoutSeconds: 5
          # It answers while the broker recovers or has no majority, which a restart would not mend.
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ include "mq.scheme" . | upper }}}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/mq}
            - {name: settings, mountPath: /etc/mq/settings, readOnly: true}
            - {name: admin, mountPath: /etc/mq/admin, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/mq/tls, readOnly: true}
            {{- end }}
            {{- if $isCluster }}
            - {name: cluster, mountPath: /etc/mq/cluster, readOnly: true}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}}
        - name: admin
          secret: {secretName: {{ required "give adminKeySecret" .Values.adminKeySecret | quote }}}
        {{- if .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ .Values.tls.secret | quote }}}
        {{- end }}
        {{- if $isCluster }}
        - name: cluster
          secret: {secretName: {{ required "more than one node needs cluster.tlsSecret" .Values.cluster.tlsSecret | quote }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
