# A small swarm on one host. docs/swarm.md says how to use it.
x-peer: &peer
  image: tepals:cpu
  init: true
  # Peers that share a data volume each take an identity of their own, and download a file only once.
  volumes: [data:/data, swarm:/swarm]

x-member: &member
  <<: *peer
  depends_on:
    bootstrap: {condition: service_healthy}

services:
  bootstrap:
    <<: *peer
    build: {context: .., dockerfile: docker/cpu.Dockerfile}
    command: bootstrap --port 31337 --announce_maddrs /dns4/bootstrap/tcp/31337 --write_config /swarm/join.yml
    healthcheck:
      test: [CMD, bash, -c, "test -s /swarm/join.yml && : </dev/tcp/127.0.0.1/31337"]
      interval: 2s
      retries: 60
    restart: unless-stopped

  server:
    <<: *member
    command: serve ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} -c /swarm/join.yml --num_blocks ${NUM_BLOCKS:-10}
    environment: {OMP_NUM_THREADS: "1"}
    deploy: {replicas: 3}
    stop_grace_period: 620s
    restart: unless-stopped

  monitor:
    <<: *member
    command: monitor -c /swarm/join.yml --host 0.0.0.0
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped

  gateway:
    <<: *member
    command: gateway ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} -c /swarm/join.yml --host 0.0.0.0
    environment: [TEPALS_API_KEYS]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

  chat:
    <<: *member
    command: chat ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} -c /swarm/join.yml
    profiles: [chat]

volumes:
  data:
  swarm:
