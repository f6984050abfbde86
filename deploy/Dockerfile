# From the repository's top: docker build -f deploy/Dockerfile -t abide .
# It is both the worker's image and the sandboxes'. For agents that need Node or Python, build theirs FROM this one.
FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
# The caches keep downloaded and compiled dependencies between builds, which needs BuildKit. Cargo goes by modification
# times, so the sources are touched: otherwise it could take the cached build of another checkout for this one's.
RUN --mount=type=cache,id=abide-registry,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,id=abide-target,target=/build,sharing=locked \
    find . -type f -exec touch {} + \
    && cargo build --profile dist --locked --package abide --target-dir /build \
    && cp /build/dist/abide /usr/local/bin/abide

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home abide \
    && install --directory --owner abide /var/lib/abide
COPY --from=build /usr/local/bin/abide /usr/local/bin/abide
USER 10001
ENV ABIDE_HOME=/var/lib/abide/home ABIDE_AUTOSTART=0 ABIDE_LOG_FORMAT=json
EXPOSE 7464 7468 9464
ENTRYPOINT ["abide"]
CMD ["worker"]
