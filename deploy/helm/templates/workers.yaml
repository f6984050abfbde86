apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
automountServiceAccountToken: {{ .Values.sandbox.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  config.toml: |
    {{- include "abide.config" . | nindent 4 }}
  models.toml: {{ quote .Values.models }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "abide.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "abide.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "abide.config" .) .Values.models | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: {{ .Release.Name }}
      {{- with .Values.imagePullSecret }}
      imagePullSecrets: [{name: {{ quote . }}}]
      {{- end }}
      # They would give the worker variables that start with ABIDE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: {{ required "set image" .Values.image | quote }}
          args: [worker]
          envFrom:
            - secretRef: {name: {{ .Values.secretName | quote }}}
          env:
            - {name: ABIDE_CONFIG, value: /etc/abide/config.toml}
            - {name: ABIDE_BLOB_URL, value: {{ required "set blobUrl" .Values.blobUrl | quote }}}
            - {name: TEMPORAL_ADDRESS, value: {{ required "set temporal.address" .Values.temporal.address | quote }}}
            - {name: TEMPORAL_NAMESPACE, value: {{ .Values.temporal.namespace | quote }}}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7464}
            - {name: http, containerPort: 7468}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/abide}
            - {name: home, mountPath: /var/lib/abide}
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/abide-tls}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{- include "abide.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7464, targetPort: grpc}
    - {name: {{ if .Values.tls.secretName }}https{{ else }}http{{ end }}, port: 7468, targetPort: http}
    {{- if .Values.consoleUrl }}
    - {name: console, port: 7466}
    {{- end }}
    {{- if .Values.webhooks }}
    - {name: webhooks, port: 7467}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "abide.selector" . | nindent 6 }}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels: {{- include "abide.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7464}, {port: 7466}, {port: 7467}, {port: 7468}, {port: 9464}]
{{- end }}
