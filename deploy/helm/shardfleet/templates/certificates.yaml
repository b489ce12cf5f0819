{{- $tls := .Values.clusterTls | default dict }}
{{- $issuer := ($tls.certManager).issuerRef }}
{{- if and (not $tls.enabled) (or $tls.existingSecret $tls.caConfigMap $tls.peerName $issuer) }}
{{- fail "the settings in clusterTls would be ignored, and traffic sent in plain text: set clusterTls.enabled" }}
{{- end }}
{{- if and $tls.existingSecret $issuer }}
{{- fail "give clusterTls.existingSecret or clusterTls.certManager.issuerRef, not both" }}
{{- end }}
{{- if and $issuer (not $issuer.name) }}
{{- fail "clusterTls.certManager.issuerRef needs the issuer's name" }}
{{- end }}
{{- if and $tls.enabled (not $tls.existingSecret) }}
{{- $name := include "shardfleet.name" . }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" (printf "%s-cluster-ca" $name) }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-cluster-ca
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: {{ $name }}-cluster-ca
  secretName: {{ $name }}-cluster-ca
  duration: 87600h
  # With the same key, a renewed CA and the old one accept each other's certificates.
  privateKey: { algorithm: ECDSA, size: 256, rotationPolicy: Never }
  issuerRef: { kind: Issuer, name: {{ $name }}-self-signed }
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-cluster-ca
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  ca: { secretName: {{ $name }}-cluster-ca }
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-cluster-tls
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  secretName: {{ $name }}-cluster-tls
  dnsNames: [{{ include "shardfleet.peerName" . | quote }}]
  # Every pod both calls and answers.
  usages: [digital signature, server auth, client auth]
  duration: {{ ($tls.certManager).duration | default "2160h" }}
  privateKey: { algorithm: ECDSA, size: 256, rotationPolicy: Always }
  issuerRef: {{ toJson $issuer }}
{{- end }}
