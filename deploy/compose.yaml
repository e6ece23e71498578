# One study on Kafka and Flink. Its folder holds study.toml, with [kafka] servers = "kafka:9092".
#   STUDY=/path/to/folder STUDY_OWNER="$(id -u):$(id -g)" docker compose -f deploy/compose.yaml up --build
name: earshot

x-earshot: &earshot
  image: earshot:0.3.0
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 1m
  user: ${STUDY_OWNER:?set STUDY_OWNER to the uid:gid that owns the study's folder}
  volumes:
    - ${STUDY:?set STUDY to the absolute path of the study's folder}:/study
  env_file:
    - path: ${STUDY}/secrets.env
      required: false
  depends_on:
    kafka: { condition: service_healthy }

x-flink: &flink
  image: flink:2.0.1-java17
  restart: unless-stopped
  environment:
    FLINK_PROPERTIES: |
      jobmanager.rpc.address: jobmanager
      taskmanager.numberOfTaskSlots: 4
      taskmanager.memory.process.size: 3g
      taskmanager.memory.jvm-metaspace.size: 512m
      execution.checkpointing.dir: file:///checkpoints
      web.submit.enable: false
  volumes:
    - checkpoints:/checkpoints
  depends_on:
    checkpoints-owner: { condition: service_completed_successfully }

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:9092"]
      interval: 30s
      start_period: 1m

  # A new volume belongs to root, and Flink does not run as root.
  checkpoints-owner:
    image: flink:2.0.1-java17
    entrypoint: [chown, "flink:flink", /checkpoints]
    user: root
    volumes:
      - checkpoints:/checkpoints

  jobmanager:
    <<: *flink
    command: jobmanager
    ports:
      - 127.0.0.1:8081:8081

  # The task manager and its Python workers find each other on localhost. This container only holds their network,
  # so that either of them can restart without cutting the other off.
  network:
    image: flink:2.0.1-java17
    entrypoint: [sleep, infinity]
    init: true
    restart: unless-stopped

  taskmanager:
    <<: *flink
    command: taskmanager
    network_mode: service:network
    depends_on:
      checkpoints-owner: { condition: service_completed_successfully }
      network: { condition: service_started, restart: true }

  workers:
    <<: *earshot
    entrypoint: [python, -P, -m, pipeline.runners.pool, "50000"]
    network_mode: service:network
    depends_on:
      network: { condition: service_started, restart: true }

  pipeline:
    <<: *earshot
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - run
      - study.toml
      - --runner=flink
      - --flink_master=jobmanager:8081
      - --environment_type=EXTERNAL
      - --environment_config=localhost:50000
    depends_on:
      kafka: { condition: service_healthy }
      jobmanager: { condition: service_started }
      taskmanager: { condition: service_started }
      workers: { condition: service_started }

  connector:
    <<: *earshot
    command: [capture, study.toml]

  archiver:
    <<: *earshot
    command: [archive, study.toml]

volumes:
  kafka:
  checkpoints:
