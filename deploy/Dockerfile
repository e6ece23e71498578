# Earshot, with the jars that submit a job to Flink. From the repository's root:
#   docker build -f deploy/Dockerfile -t earshot:0.3.0 .
FROM python:3.11-slim-bookworm AS base
# Debian removes superseded versions from its archive, so a pinned one would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jdk-headless \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/earshot/bin:$PATH XDG_CACHE_HOME=/opt/earshot/cache

FROM base AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends maven \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=embeddings,gcs,msk,registry,s3
COPY . /source
RUN python -m venv /opt/earshot \
    && /opt/earshot/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && /opt/earshot/bin/python -c "from pipeline.runners.java import POM, jvm; jvm.jars(POM)"

FROM base
COPY --from=build /opt/earshot /opt/earshot
# The number is that of Flink's user, so that the two can share a volume.
# Compose runs the image as the study's owner instead, so any user may add to the cache.
RUN useradd --uid 9999 --create-home earshot \
    && install -d -o earshot /study \
    && chmod 1777 /opt/earshot/cache /opt/earshot/cache/earshot /opt/earshot/cache/earshot/jars
USER 9999
WORKDIR /study
ENV MPLCONFIGDIR=/tmp/matplotlib HF_HOME=/tmp/huggingface
ENTRYPOINT ["earshot"]
CMD ["--help"]
