{{- $secrets := .Values.secretMounts }}
{{- range include "walpost.secretFiles" . | fromJson }}{{ $secrets = append $secrets .name | uniq }}{{ end }}
{{- $seen := list }}
{{- range $slot := .Values.slots }}
{{- if has $slot.name $seen }}{{ fail (printf "slots has %s twice" $slot.name) }}{{ end }}
{{- $seen = append $seen $slot.name }}
{{- $name := printf "%s-%s" (include "walpost.name" $) (replace "_" "-" $slot.name) }}
{{- $standby := hasKey $slot "standby" | ternary $slot.standby $.Values.standby }}
{{- $selector := printf "%s\nwalpost/slot: %q" (include "walpost.selector" $) $slot.name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "walpost.labels" $ | nindent 4 }}
spec:
  replicas: {{ $standby | ternary 2 1 }}
  # A new pod is ready as a standby before the old one releases the slot.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $selector) $.Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $.Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ $.Values.serviceAccount.name | default (include "walpost.name" $) }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $.Values.drainTimeoutSeconds 10 }}
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if $standby }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      {{- end }}
      containers:
        - name: walpost
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [run]
          env: {{- include "walpost.env" (list $ $slot) | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $.Values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- $slot.resources | default $.Values.resources | toYaml | nindent 12 }}
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $index, $secret := $secrets }}
            - {name: secret-{{ $index }}, mountPath: /etc/walpost/secrets/{{ $secret }}, readOnly: true}
            {{- end }}
            {{- with $.Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        # For token commands: walpost itself writes no file.
        - {name: tmp, emptyDir: {sizeLimit: 16Mi}}
        {{- /* libpq refuses a private key that others can read. */}}
        {{- range $index, $secret := $secrets }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
        {{- end }}
        {{- with $.Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if $standby }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "walpost.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # During an outage of Kafka no pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
