# One image for the template's launcher and for the workers. `flex.py build` builds it; by hand, from the repository's root:
#   docker build -f templates/dataflow/Dockerfile --build-arg IMAGE=NAME -t NAME .
ARG BEAM_VERSION=2.78.0
FROM apache/beam_python3.11_sdk:${BEAM_VERSION} AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:20261026-rc00 AS launcher
FROM python:3.11.16-slim-bookworm

COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

# Nothing is left to install at launch, which has 12 minutes, or on a worker, which then needs no route to PyPI.
ARG BEAM_VERSION
WORKDIR /opt/beam-tok
COPY . .
RUN pip install --no-cache-dir "apache-beam[gcp]==${BEAM_VERSION}" ".[curate,gcs,html,language,s3]" \
    && pip check \
    && rm -rf beam_tok build

# numba's cache is for one kind of processor, and the workers' may not be the builder's. -P imports the installed package.
ENV NUMBA_CPU_NAME=generic
RUN python -P -m beam_tok.warm

# The launcher tells Dataflow to run the workers from this same image, so it has to know the image's name.
ARG IMAGE
ENV BEAM_TOK_IMAGE=${IMAGE}
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/beam-tok/pipelines/dataflow_template.py

# Dataflow starts the launcher by its path, whatever the entry point is.
ENTRYPOINT ["/opt/apache/beam/boot"]
