# `make image` builds the files on the host and passes them as the context named rootfs, which
# skips the first two stages. A plain `docker build .` needs nothing but Docker.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN make rootfs

FROM scratch AS rootfs
COPY --from=build /source/target/rootfs /

FROM scratch
LABEL org.opencontainers.image.title="timebox" \
      org.opencontainers.image.description="Rotates, archives and restores time-boxed CouchDB and Cloudant databases" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=rootfs / /
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["/timebox"]
CMD ["run"]
