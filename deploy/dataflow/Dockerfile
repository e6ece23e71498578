# One image for the Flex Template's launcher and for Dataflow's workers. From the repository's root:
#   docker build -f deploy/dataflow/Dockerfile -t IMAGE .
# It keeps the base image's user, root, and its entry point, as Dataflow expects.
ARG LAUNCHER_TAG=latest
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:${LAUNCHER_TAG} AS launcher

FROM apache/beam_python3.11_sdk:2.77.0
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
# The launcher needs Java to build KafkaIO's part of the graph.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jdk-headless maven \
    && rm -rf /var/lib/apt/lists/*
ENV XDG_CACHE_HOME=/opt/earshot/cache
COPY . /opt/earshot/source
RUN pip install --no-cache-dir --constraint /opt/earshot/source/constraints.txt \
        "/opt/earshot/source[dataflow,embeddings,gcs]" \
    && python -c "from pipeline.runners.java import POM, jvm; jvm.jars(POM)" \
    && rm -rf /root/.m2
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/earshot/source/deploy/dataflow/launcher.py
