# The three parts of a study. The volume holds study.toml, its model and the run directory.
# The probes and the Service need metrics_port = 9464 and metrics_host = "0.0.0.0" in study.toml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: earshot-study
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: earshot
spec:
  # A second copy of any part would be refused, so the old pod must go first.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: earshot }
  template:
    metadata:
      labels: { app: earshot }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: { runAsNonRoot: true, runAsUser: 9999, fsGroup: 9999 }
      volumes:
        - name: study
          persistentVolumeClaim: { claimName: earshot-study }
      containers:
        - name: connector
          image: earshot:0.3.0
          args: [capture, study.toml]
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
            - secretRef: { name: earshot-platform, optional: true }
          # Windows that stay overdue for an hour mean that the connector or the pipeline is stuck.
          livenessProbe: &windows-arrive
            exec:
              command:
                - python
                - -c
                - |
                  import re, sys, urllib.request
                  metrics = urllib.request.urlopen("http://127.0.0.1:9464/metrics", timeout=20).read().decode()
                  lag = re.search(r"^earshot_lag_seconds (\S+)", metrics, re.MULTILINE)
                  sys.exit(lag is None or float(lag[1]) > 600)
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 50
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: study, mountPath: /study }
        - name: pipeline
          image: earshot:0.3.0
          args:
            - run
            - study.toml
            - --runner=flink
            - --flink_master=earshot-flink-rest:8081
            - --environment_type=EXTERNAL
            - --environment_config=localhost:50000
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
            - secretRef: { name: earshot-platform, optional: true } # to look up the seeds
          livenessProbe: *windows-arrive
          resources:
            requests: { cpu: 100m, memory: 1Gi }
          securityContext: *confined
          volumeMounts: *mounts
        - name: archiver
          image: earshot:0.3.0
          args: [archive, study.toml]
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
          ports:
            - { name: metrics, containerPort: 9464 }
          # Metrics are served once the pipeline has made the run directory.
          startupProbe:
            httpGet: &metrics { path: /metrics, port: metrics }
            timeoutSeconds: 10
            failureThreshold: 90
          readinessProbe:
            httpGet: *metrics
            timeoutSeconds: 10
          livenessProbe:
            httpGet: *metrics
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          resources:
            requests: { cpu: 100m, memory: 512Mi }
          securityContext: *confined
          volumeMounts: *mounts
---
apiVersion: v1
kind: Service
metadata:
  name: earshot-metrics
  labels: { app: earshot }
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
spec:
  selector: { app: earshot }
  # Metrics matter most while another part of the pod is down.
  publishNotReadyAddresses: true
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
