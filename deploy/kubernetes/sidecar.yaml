# walpost in an application's own pods, on Kubernetes 1.29 or newer. One replica's walpost streams
# and the others stand by. Run `walpost init` first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: shop}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shop}
    spec:
      # The application's time to stop, and then --drain-timeout.
      terminationGracePeriodSeconds: 65
      securityContext:
        fsGroup: 65532
      containers:
        - name: shop
          image: shop:1.0.0
      initContainers:
        - name: walpost
          image: walpost:0.1.0
          # This makes it a sidecar, which is stopped after the application.
          restartPolicy: Always
          # A container that has exited or fails a probe takes its whole pod out of service. The
          # application must keep writing to the outbox even if the relay fails, so there are
          # no probes, and the shell restarts walpost. The alerts fire when walpost is down.
          command:
            - sh
            - -c
            - |
              trap 'kill $!; wait $!; exit 0' TERM
              while true; do
                walpost run & wait $!
                sleep 60 & wait $!
              done
          env:
            - {name: WALPOST_SLOT, value: shop}
            - {name: WALPOST_POSTGRES, value: host=postgres dbname=shop user=walpost}
            - {name: WALPOST_POSTGRES_PASSWORD_FILE, value: /etc/walpost/postgres/password}
            - {name: WALPOST_BROKERS, value: "kafka:9092"}
            - {name: WALPOST_LISTEN, value: ":9782"}
            - {name: WALPOST_LOG_FORMAT, value: json}
          ports:
            - {name: walpost, containerPort: 9782}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: walpost-postgres, mountPath: /etc/walpost/postgres, readOnly: true}
      volumes:
        - name: walpost-postgres
          secret: {secretName: walpost-postgres, defaultMode: 0440}
