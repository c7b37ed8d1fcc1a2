# One image stands for all of Longhorn's, since an emulated worker takes a minute to import it.
FROM scratch
COPY root /
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
ENTRYPOINT ["/bin/sh", "/entry.sh"]
