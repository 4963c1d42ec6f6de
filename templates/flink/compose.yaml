# A Flink cluster on one machine, with two slots. docs/flink.md shows how to submit a job.
#
# Keep the input and the output below BEAM_TOK_DATA, and give them as absolute paths. From the repository's root, run:
#
#   export BEAM_TOK_DATA=/srv/corpora BEAM_TOK_USER=$(id -u)
#   docker compose -f templates/flink/compose.yaml up --build --detach
#
# On a cluster of your own, allow 128 MB of taskmanager.memory.network.min for each slot, and start the restart delay at
# 5 seconds or more.
#
# If your Python or Beam differs from the Dockerfile's, set the build arguments PYTHON_VERSION and BEAM_VERSION.
name: beam-tok-flink

x-flink: &flink
  image: flink:1.20.5-java17
  restart: unless-stopped
  environment:
    FLINK_PROPERTIES: |
      jobmanager.rpc.address: jobmanager
      taskmanager.numberOfTaskSlots: 2
      taskmanager.memory.process.size: 4g
      taskmanager.memory.network.min: 256m
      taskmanager.memory.task.off-heap.size: 768m
      taskmanager.memory.jvm-metaspace.size: 512m
      taskmanager.memory.managed.size: 512m
      restart-strategy.type: exponential-delay
      restart-strategy.exponential-delay.initial-backoff: 5 s
      restart-strategy.exponential-delay.max-backoff: 15 s
      restart-strategy.exponential-delay.attempts-before-reset-backoff: 10

services:
  jobmanager:
    <<: *flink
    command: jobmanager
    ports:
      # Whoever reaches this port can run code on the cluster.
      - 127.0.0.1:8081:8081

  taskmanager:
    <<: *flink
    command: taskmanager
    depends_on:
      - jobmanager

  workers:
    image: beam-tok-worker:1
    build:
      context: ../..
      dockerfile: templates/flink/Dockerfile
    init: true
    restart: unless-stopped
    # A TaskManager and its workers call each other at localhost.
    network_mode: service:taskmanager
    # The workers and `beam-tok run` write to the same folders, so they are the same user.
    user: ${BEAM_TOK_USER:?Set BEAM_TOK_USER to the output of id -u}
    environment:
      HOME: /tmp
      HF_TOKEN:
    volumes:
      # The same path inside and outside, so that one config is right for both.
      - type: bind
        source: ${BEAM_TOK_DATA:?Set BEAM_TOK_DATA to the absolute path of the folder for input and output}
        target: ${BEAM_TOK_DATA}
