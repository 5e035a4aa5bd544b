# Build from the repository's root: docker build -f docker/cuda.Dockerfile -t tepals:cuda .
# torch's wheels hold the CUDA libraries, and `docker run --gpus` adds the driver.
FROM python:3.11-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

WORKDIR /tmp/tepals
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]' \
    && useradd --create-home --uid 1000 tepals \
    && install --directory --owner tepals /data /swarm

USER 1000
ENV HF_HOME=/data/hub XDG_CACHE_HOME=/data/cache XDG_DATA_HOME=/data/share
WORKDIR /data
VOLUME /data
ENTRYPOINT ["tepals"]
CMD ["--help"]
