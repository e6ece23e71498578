# A session cluster for the Flink Kubernetes Operator, whose chart makes the service account. It is reached at
# earshot-flink-rest:8081. `earshot run` submits the job, and its jars with it.
apiVersion: flink.apache.org/v1beta1
kind: FlinkDeployment
metadata:
  name: earshot-flink
spec:
  image: flink:2.0.1-java17
  flinkVersion: v2_0
  serviceAccount: flink
  flinkConfiguration:
    taskmanager.numberOfTaskSlots: "4"
    taskmanager.memory.jvm-metaspace.size: 512m
    execution.checkpointing.dir: file:///study/flink/checkpoints
    # A new job manager finds the running job here, and restores it from its last checkpoint.
    high-availability.type: kubernetes
    high-availability.storageDir: file:///study/flink/recovery
    web.submit.enable: "false"
  podTemplate:
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 9999, fsGroup: 9999 }
      volumes:
        - name: study
          persistentVolumeClaim: { claimName: earshot-study }
      containers:
        - name: flink-main-container
          # KafkaIO runs in this container, and reads Kafka's password here.
          envFrom:
            - secretRef: { name: earshot-kafka, optional: true }
          volumeMounts:
            - { name: study, mountPath: /study }
  jobManager:
    resource: { cpu: 0.5, memory: 2g }
  taskManager:
    resource: { cpu: 1, memory: 3g }
    podTemplate:
      spec:
        containers:
          # The operator merges this list with the one above by position.
          - name: flink-main-container
          - name: workers
            image: earshot:0.3.0
            command: [python, -P, -m, pipeline.runners.pool, "50000"]
            # The pool listens on loopback alone, where a TCP probe cannot reach it.
            startupProbe:
              exec: &listens
                command: [python, -c, "import socket; socket.create_connection(('127.0.0.1', 50000), 5)"]
              timeoutSeconds: 10
              failureThreshold: 30
            livenessProbe:
              exec: *listens
              periodSeconds: 30
              timeoutSeconds: 10
            resources:
              requests: { cpu: "1", memory: 2Gi }
            volumeMounts:
              - { name: study, mountPath: /study }
