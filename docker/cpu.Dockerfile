# Build from the repository's root: docker build -f docker/cpu.Dockerfile -t tepals:cpu .
# torch comes from conda-forge, because pip's default build for Linux brings gigabytes of CUDA.
FROM mambaorg/micromamba:2.3.2
RUN micromamba install --yes --name base --channel conda-forge python=3.11 pip pytorch-cpu=2.13.0 \
    && micromamba clean --all --yes
ENV PATH=/opt/conda/bin:$PATH

WORKDIR /tmp/tepals
COPY --chown=$MAMBA_USER:$MAMBA_USER pyproject.toml constraints.txt README.md LICENSE ./
COPY --chown=$MAMBA_USER:$MAMBA_USER src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]'

USER 0
# The native kernel is compiled for the host's processor, when a server first starts.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN install --directory --owner 1000 /data /swarm /home/tepals && useradd --uid 1000 tepals

USER 1000
ENV HF_HOME=/data/hub XDG_CACHE_HOME=/data/cache XDG_DATA_HOME=/data/share
WORKDIR /data
VOLUME /data
ENTRYPOINT ["tepals"]
CMD ["--help"]
