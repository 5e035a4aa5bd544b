# Build from the repository's root: docker build -f docker/cuda.Dockerfile -t tepals:cuda .
# torch's wheels bring the CUDA 13 libraries and Triton. `docker run --gpus` adds the driver, which must be 580 or later.
FROM python:3.11-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton compiles its launcher when a server first starts, as --host_experts does the native kernels.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

WORKDIR /tmp/tepals
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]' \
    && useradd --create-home --uid 1000 tepals \
    && install --directory --owner tepals /data /swarm

USER 1000
ENV HF_HOME=/data/hub XDG_CACHE_HOME=/data/cache XDG_DATA_HOME=/data/share TRITON_CACHE_DIR=/data/cache/triton
WORKDIR /data
VOLUME /data
ENTRYPOINT ["tepals"]
CMD ["--help"]
