{{- define "walpost.name" -}}
{{ .Release.Name }}{{ if not (contains "walpost" .Release.Name) }}-walpost{{ end }}
{{- end }}

{{- define "walpost.selector" -}}
app.kubernetes.io/name: walpost
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "walpost.labels" -}}
{{ include "walpost.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Go would print a large number with an exponent. */}}
{{- define "walpost.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* The secrets that are given, by the flag that takes each as a file. */}}
{{- define "walpost.secretFiles" -}}
{{- $files := dict }}
{{- with .Values.postgres.passwordSecret }}{{ $_ := set $files "postgres-password-file" . }}{{ end }}
{{- with .Values.kafka.passwordSecret }}{{ $_ := set $files "kafka-password-file" . }}{{ end }}
{{- with .Values.kafka.configSecret }}{{ $_ := set $files "kafka-config" . }}{{ end }}
{{- toJson $files }}
{{- end }}

{{/* Every flag of a slot as JSON, from (list ROOT SLOT). */}}
{{- define "walpost.flags" -}}
{{- $values := (first .).Values }}
{{- $slot := last . }}
{{- $flags := dict "slot" $slot.name "listen" (print ":" $values.port) "drain-timeout" (print $values.drainTimeoutSeconds "s") }}
{{- with $values.postgres.connection }}{{ $_ := set $flags "postgres" . }}{{ end }}
{{- with $values.kafka.brokers }}{{ $_ := set $flags "brokers" . }}{{ end }}
{{- range $flag, $secret := include "walpost.secretFiles" (first .) | fromJson }}
  {{- $_ := set $flags $flag (printf "/etc/walpost/secrets/%s/%s" $secret.name $secret.key) }}
{{- end }}

{{- range $name, $value := $values.kafka.properties }}
  {{- if regexMatch "(password|secret|passphrase|key\\.pem|jaas\\.config)$" $name }}
    {{- fail (printf "kafka.properties has %s, which the pod's spec would show: use kafka.passwordSecret or kafka.configSecret" $name) }}
  {{- end }}
  {{- $_ := set $flags "kafka-property" (append (get $flags "kafka-property" | default list) (print $name "=" (include "walpost.text" $value))) }}
{{- end }}

{{- $refused := dict
  "slot" "name it under slots"
  "listen" "set port"
  "drain-timeout" "set drainTimeoutSeconds"
  "kafka-property" "set kafka.properties"
  "new-slot" "it would hide every later loss, so give it to `walpost init` manually"
  "force" "give it to `walpost drop` manually"
  "until-caught-up" "a Deployment would restart it indefinitely" }}
{{- range list $values.flags $slot.flags }}
  {{- range $name, $value := . }}
    {{- if hasKey $refused $name }}
      {{- fail (printf "flags.%s is not allowed: %s" $name (get $refused $name)) }}
    {{- end }}
    {{- $_ := set $flags $name $value }}
  {{- end }}
{{- end }}

{{- if regexMatch "password *=|://[^/@]*:[^/@]*@" (toString $flags.postgres) }}
  {{- fail "the Postgres connection holds a password, which the pod's spec would show: use postgres.passwordSecret" }}
{{- else if and $flags.postgres $values.postgres.connectionSecret }}
  {{- fail "set only one of postgres.connection and postgres.connectionSecret" }}
{{- else if not (or $flags.postgres $values.postgres.connectionSecret $values.env) }}
  {{- fail "set postgres.connection or postgres.connectionSecret" }}
{{- else if not (or $flags.brokers $values.kafka.configSecret $values.env) }}
  {{- fail "set kafka.brokers" }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* The flags as variables, so that any command run in the pod has them. From (list ROOT SLOT). */}}
{{- define "walpost.env" -}}
{{- $values := (first .).Values }}
{{- $env := $values.env }}
{{- with $values.postgres.connectionSecret }}
  {{- $env = append $env (dict "name" "WALPOST_POSTGRES" "valueFrom" (dict "secretKeyRef" .)) }}
{{- end }}
{{- range $name, $value := include "walpost.flags" . | fromJson }}
  {{- $text := kindIs "slice" $value | ternary (join "\n" $value) (include "walpost.text" $value) }}
  {{- /* YAML reads a bare `off` as false, and a boolean flag takes `off` too. */}}
  {{- if and (kindIs "bool" $value) (not $value) }}{{ $text = "off" }}{{ end }}
  {{- /* Kubernetes would expand a bare $(NAME). */}}
  {{- if not (kindIs "invalid" $value) }}
    {{- $env = append $env (dict "name" (print "WALPOST_" (upper $name | replace "-" "_")) "value" (replace "$" "$$" $text)) }}
  {{- end }}
{{- end }}
{{- toYaml $env }}
{{- end }}
