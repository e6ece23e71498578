# The three parts of a study. The volume holds study.toml, its model and the run directory.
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
          image: earshot:0.1.0
          args: [capture, study.toml]
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
            - secretRef: { name: earshot-platform, optional: true }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: study, mountPath: /study }
        - name: pipeline
          image: earshot:0.1.0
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
          resources:
            requests: { cpu: 100m, memory: 1Gi }
          securityContext: *confined
          volumeMounts: *mounts
        - name: archiver
          image: earshot:0.1.0
          args: [archive, study.toml]
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
          securityContext: *confined
          volumeMounts: *mounts
