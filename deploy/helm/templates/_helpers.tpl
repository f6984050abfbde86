{{- define "abide.selector" -}}
app.kubernetes.io/name: abide
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "abide.sandboxNamespace" -}}
{{ .Values.sandbox.namespace | default (printf "%s-sandboxes" .Release.Name) }}
{{- end }}

{{- define "abide.config" -}}
mode = "cloud"
metrics_listen = "0.0.0.0:9464"
drain_seconds = {{ .Values.drainSeconds }}
{{- with .Values.temporal.ui }}
temporal_ui = {{ quote . }}
{{- end }}
{{- if .Values.webhooks }}
webhooks_listen = "0.0.0.0:7467"
{{- end }}
{{ .Values.config }}
{{- with .Values.consoleUrl }}

[console]
listen = "0.0.0.0:7466"
url = {{ quote . }}
{{- end }}

[http]
listen = "0.0.0.0:7468"
{{- range $key, $value := .Values.http }}
{{ $key }} = {{ toJson $value }}
{{- end }}

[api]
listen = "0.0.0.0:7464"
{{- if .Values.tls.secretName }}
tls_cert = "/etc/abide-tls/tls.crt"
tls_key = "/etc/abide-tls/tls.key"
{{- else if .Values.tls.behindProxy }}
behind_tls_proxy = true
{{- else }}
{{- fail "set tls.secretName, or tls.behindProxy if a mesh or a proxy provides TLS" }}
{{- end }}

{{- with .Values.sandbox }}{{ if .enabled }}

[sandbox]
driver = "kubernetes"
image = {{ .image | default $.Values.image | quote }}
namespace = {{ include "abide.sandboxNamespace" $ | quote }}
address = "http{{ if $.Values.tls.secretName }}s{{ end }}://{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc:7464"
{{- if $.Values.tls.secretName }}
ca_file = "/etc/abide-tls/ca.crt"
{{- end }}
{{- with .storageClass }}
storage_class = {{ quote . }}
{{- end }}
{{- with $.Values.imagePullSecret }}
pull_secret = {{ quote . }}
{{- end }}
{{- with .runtimeClass }}
runtime_class = {{ quote . }}
{{- end }}
{{- end }}{{ end }}
{{- end }}
