# A Prefect worker or a Ray node. torch's own build uses a GPU if the container has one.
FROM python:3.11-slim-bookworm

# For METEOR and SPICE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jre-headless \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[ray]' \
    && useradd --create-home scenecap

USER scenecap
ENV DO_NOT_TRACK=1 RAY_USAGE_STATS_ENABLED=0 PREFECT_LOGGING_EXTRA_LOGGERS=scenecap
RUN scenecap setup

CMD ["prefect", "worker", "start", "--pool", "scenecap", "--limit", "1", "--install-policy", "never"]
