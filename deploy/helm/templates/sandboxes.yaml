{{- if .Values.sandbox.enabled }}
{{- $namespace := include "abide.sandboxNamespace" . }}
# A namespace of their own, since whoever may create a Deployment can read every Secret beside it.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ .Release.Name }}, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [create, delete, get, list, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, delete, list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ .Release.Name }}, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ .Release.Name }}, namespace: {{ $namespace }}}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 7464}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace }}}
          podSelector:
            matchLabels: {{- include "abide.selector" . | nindent 14 }}
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson .Values.sandbox.closedNetworks }}}
{{- end }}
{{- end }}
