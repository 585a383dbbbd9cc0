# From the repository's root: docker build -f deploy/Dockerfile -t manylora .
# This file has not been built or run.
FROM python:3.12-slim

# Triton compiles its launchers with gcc. KubeRay's probes use wget. torch's wheel brings CUDA's
# libraries, and NVIDIA's container toolkit the driver: release 580 or later for CUDA 13.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/manylora/
COPY src /opt/manylora/src
RUN pip install --no-cache-dir '/opt/manylora[ray,s3]'

# Models and compiled kernels go to ~/.cache; mount a volume there to keep them.
RUN useradd --create-home --uid 1000 manylora \
    && install -d -o manylora /home/manylora/.cache /state
USER 1000
WORKDIR /home/manylora
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/home/manylora/.cache/triton
# GKE mounts the driver's libraries and programs here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
EXPOSE 8000

# docker run --gpus all -p 8000:8000 -e MANYLORA_API_KEY manylora \
#     serve MODEL --device cuda --host 0.0.0.0
ENTRYPOINT ["manylora"]
