# From the repository's root: docker build -f deploy/Dockerfile -t YOUR_IMAGE .
# Torch's wheels bring their own CUDA libraries, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim

# Ray's cluster launcher needs rsync and ssh, and KubeRay's health probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raysfda
COPY requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt boto3 google-api-python-client google-cloud-storage
COPY pyproject.toml README.md ./
COPY raysfda raysfda
COPY search_spaces search_spaces
COPY entrypoints entrypoints
RUN pip install --no-cache-dir --no-deps .

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Without these, the NVIDIA runtime exposes no GPU. Kubernetes overrides the first with the pod's own GPUs.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
