# From the top of the checkout: docker build -f deploy/container/Dockerfile -t walpost:0.1.0 .
#
# Both stages are Debian 13, which has librdkafka 2.8. Before 2.6.1, SCRAM fails against Kafka 4.
# Packages are not pinned, since Debian removes a version when it patches it.
# hadolint global ignore=DL3008
FROM gcc:16-trixie AS build
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /source
COPY deploy/build-packages.txt pyproject.toml ./
RUN apt-get update \
    && grep -v '^#' build-packages.txt | xargs apt-get install -y --no-install-recommends python3-venv \
    && pkg-config --atleast-version=2.6.1 rdkafka \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --group build
ENV PATH=/opt/venv/bin:$PATH
COPY . .
RUN meson setup build --prefix=/usr/local --strip && meson install -C build --destdir /staged

FROM debian:13-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libevent-core-2.1-7t64 \
        libjansson4 libpcre2-8-0 libpq5 libprotobuf-c1 librdkafka1 libssl3t64 libuuid1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /nonexistent --shell /usr/sbin/nologin walpost
COPY --from=build /staged/usr/local/bin/walpost /usr/local/bin/
COPY --from=build /staged/usr/local/share/walpost /usr/local/share/walpost
USER 65532:65532
# Fails the build if a library is missing.
RUN ["walpost", "--version"]
LABEL org.opencontainers.image.title="walpost" org.opencontainers.image.licenses="Apache-2.0"
EXPOSE 9782
ENTRYPOINT ["walpost"]
CMD ["run"]
