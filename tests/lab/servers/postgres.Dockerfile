# Stops as the official image does: SIGINT ends the sessions, where SIGTERM would wait for them.
FROM scratch
COPY root /
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["/usr/lib/postgresql/15/bin/postgres"]
