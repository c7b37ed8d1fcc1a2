# The sandbox image too, so its entry point has the name that a real sandbox has.
FROM scratch
COPY dist/lab /pause
ENTRYPOINT ["/pause"]
