# A standalone Spark cluster on one machine, with two workers. docs/spark.md explains the settings.
#
# Keep the config, its input and its output in the folder BEAM_TOK_DATA. Start the cluster from the repository's root:
#
#   export BEAM_TOK_DATA=/srv/corpora BEAM_TOK_USER=$(id -u) COMPOSE_FILE=templates/spark/compose.yaml
#   docker compose build
#   docker compose up --detach
#
# When http://localhost:8080 shows two workers, submit a job:
#
#   docker compose run --rm beam-tok run job.yaml --runner=SparkRunner --spark_master_url=spark://master:7077 \
#       --spark_job_server_jar=/opt/job-server.jar
name: beam-tok-spark

x-spark: &spark
  image: beam-tok-spark:1
  pull_policy: never
  init: true
  environment:
    HF_TOKEN:
    # Each executor leaves a copy of the job server's jar, which Spark would otherwise keep for ever.
    SPARK_WORKER_OPTS: -Dspark.worker.cleanup.enabled=true -Dspark.worker.cleanup.appDataTtl=86400
  volumes:
    # The same path inside and outside, so that one config is right for both.
    - type: bind
      source: ${BEAM_TOK_DATA:?Set BEAM_TOK_DATA to the absolute path of the folder for input and output}
      target: ${BEAM_TOK_DATA}

services:
  master:
    <<: *spark
    build:
      context: ../..
      dockerfile: templates/spark/Dockerfile
      args:
        USER_ID: ${BEAM_TOK_USER:?Set BEAM_TOK_USER to the output of id -u}
    command: spark-class org.apache.spark.deploy.master.Master --host master
    restart: unless-stopped
    ports:
      # Whoever reaches this page can stop jobs.
      - 127.0.0.1:8080:8080

  worker:
    <<: *spark
    command: >-
      spark-class org.apache.spark.deploy.worker.Worker --cores 1 --memory 2g --work-dir /home/spark/work
      spark://master:7077
    restart: unless-stopped
    depends_on:
      - master
    deploy:
      replicas: 2

  # Executors connect back to the command that submits, so it runs inside the cluster's network.
  beam-tok:
    <<: *spark
    profiles:
      - command
    working_dir: ${BEAM_TOK_DATA}
    entrypoint: beam-tok
