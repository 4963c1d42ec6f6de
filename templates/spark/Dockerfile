# Spark, Beam's job server and beam-tok in one image, for the master, the workers and the command that submits.
# Build it from the repository's root:
#   docker build -f templates/spark/Dockerfile -t beam-tok-spark:1 .
ARG SPARK_VERSION=3.5.10

FROM maven:3.9.9-eclipse-temurin-17 AS job-server
ARG SPARK_VERSION
WORKDIR /build
COPY beam_tok/runners/job_server.xml .
RUN mvn --quiet --file job_server.xml "-Dspark=${SPARK_VERSION}" package

FROM python:3.11.7-slim-bookworm
ARG SPARK_VERSION
ARG BEAM_VERSION=2.78.0
# The workers and `beam-tok run` write to the same folders as you do. Spark needs a name for that user.
ARG USER_ID=1000
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --non-unique --uid "${USER_ID}" spark
COPY --from=job-server /build/beam-job-server/job-server.jar /opt/job-server.jar
WORKDIR /opt/beam-tok
COPY . .
RUN pip install --no-cache-dir "pyspark==${SPARK_VERSION}" "apache-beam[gcp]==${BEAM_VERSION}" ".[all]"

# Away from the copied source, Python imports the installed package.
WORKDIR /home/spark
USER spark
# numba's cache is for one kind of processor, and the workers' may not be the builder's.
ENV NUMBA_CPU_NAME=generic
RUN python -m beam_tok.warm
