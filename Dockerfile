# The same image as `make image` gives, for those who have a container engine.
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build-static

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/LICENSE /usr/share/doc/dlock/
COPY --from=build /src/target/release/dlock /usr/bin/
USER 65532:65532
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/dlock"]
