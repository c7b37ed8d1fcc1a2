# One static binary in an empty image. `--target controller` adds Debian's fence agents to it.
#
# BINARY=compiled (the default) builds it from this source. BINARY=prebuilt takes dist/unmoor from
# the build context, and pulls nothing.
ARG BINARY=compiled
# Podman and buildah may need the name in full, with its registry.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG DEBIAN_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS compiled
WORKDIR /source
COPY . .
# Naming the target keeps crt-static away from the procedural macros, which cannot be static.
# Packed relocations save 0.6 MB of each node's memory. They need glibc 2.36 in RUST_IMAGE: with an
# older one the binary would not start, so it is tried here.
RUN target="$(rustc --print host-tuple)" \
    && RUSTFLAGS="-C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs" \
       cargo build --release --locked --bin unmoor --target "$target" \
    && cp "target/$target/release/unmoor" /unmoor \
    && /unmoor --version

FROM scratch AS prebuilt
COPY --chmod=755 dist/unmoor /unmoor

FROM ${BINARY} AS binary

FROM ${DEBIAN_IMAGE} AS controller
LABEL org.opencontainers.image.title="unmoor-controller" \
      org.opencontainers.image.description="Gives the volumes of a Kubernetes node that is off back"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates fence-agents ipmitool tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=binary /unmoor /unmoor
USER 65532:65532
# tini reaps what a fence agent leaves behind when it is killed at its time limit.
ENTRYPOINT ["/usr/bin/tini", "--", "/unmoor"]

FROM scratch
LABEL org.opencontainers.image.title="unmoor" \
      org.opencontainers.image.description="Gives a Kubernetes node's volumes back before the node shuts down or breaks" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=binary /unmoor /unmoor
# Only the agent needs root, and its DaemonSet asks for it.
USER 65532:65532
ENTRYPOINT ["/unmoor"]
