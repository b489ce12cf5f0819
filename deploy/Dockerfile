# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  --build-arg COMMIT=$(git rev-parse HEAD) -t shardfleet:0.1.0 .
#   docker build -f deploy/Dockerfile --target cuda --build-arg COMMIT=$(git rev-parse HEAD) -t shardfleet:0.1.0-cuda .

# Names are given in full, since buildah and Podman have no default registry.
FROM docker.io/library/rust:1.95-slim-bookworm AS build
# jemalloc is built with make.
RUN apt-get update && apt-get install -y --no-install-recommends make && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
ARG COMMIT=""
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    SHARDFLEET_COMMIT="$COMMIT" cargo build --release --locked && cp target/release/shardfleet /shardfleet

# The runtime image has NVRTC, cuBLAS and NCCL. The driver's libraries come from the host.
FROM docker.io/nvidia/cuda:12.8.1-runtime-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data shardfleet && install -d -o 10001 -g 10001 /data
COPY --from=build /shardfleet /usr/local/bin/shardfleet
COPY LICENSE /usr/share/doc/shardfleet/
# The base image would refuse most drivers before 12.8, which the server does not need.
ENV NVIDIA_REQUIRE_CUDA="cuda>=12.0"
ENV HOSTNAME=0.0.0.0 HOME=/data HF_HOME=/data
USER 10001:10001
VOLUME /data
EXPOSE 3000
ENTRYPOINT ["shardfleet"]
CMD ["serve"]

# Last, so that it is what a build without --target makes.
FROM docker.io/library/debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data shardfleet && install -d -o 10001 -g 10001 /data
COPY --from=build /shardfleet /usr/local/bin/shardfleet
COPY LICENSE /usr/share/doc/shardfleet/
ENV HOSTNAME=0.0.0.0 HOME=/data HF_HOME=/data
USER 10001:10001
VOLUME /data
EXPOSE 3000
ENTRYPOINT ["shardfleet"]
CMD ["serve"]
