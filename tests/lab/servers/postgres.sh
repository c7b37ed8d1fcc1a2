#!/bin/sh
# PostgreSQL's image and databases. Runs in the servers' root.
set -eu

bin=/usr/lib/postgresql/15/bin
as_postgres() {
    setpriv --reuid=postgres --regid=postgres --clear-groups "$@"
}

case $1 in
image) # DIRECTORY: what a container needs to run the server
    mkdir -p "$2/etc" "$2/tmp"
    # shellcheck disable=SC2046 # one word for each library
    cp --parents --dereference --target-directory="$2" $bin/postgres /etc/passwd \
        /usr/share/postgresql/15/timezonesets/Default $(ldd $bin/postgres | grep -o '/[^ ]*')
    mkdir -p "$2/usr/lib/postgresql/15/lib" "$2/usr/share/zoneinfo"
    ;;
create) # DIRECTORY: a database with an empty table
    install -d -o postgres -g postgres -m 700 "$2"
    as_postgres initdb --auth=trust --no-sync --no-locale --wal-segsize=1 "$2"
    echo 'host all all all trust' > "$2/pg_hba.conf"
    cat > "$2/postgresql.conf" <<END
listen_addresses = '*'
unix_socket_directories = ''
shared_buffers = 8MB
max_connections = 10
autovacuum = off
logging_collector = on
log_directory = '.'
log_filename = 'log'
END
    echo 'CREATE TABLE records (slot serial PRIMARY KEY, record text)' |
        as_postgres postgres --single -D "$2" postgres
    ;;
rows) # DIRECTORY: recovers a copy of a database, and prints its rows
    chown -R postgres: "$2"
    chmod 700 "$2"
    rm -f "$2/postmaster.pid"
    echo "COPY records TO '$2/rows'" | as_postgres postgres --single -F -D "$2" postgres >&2
    cat "$2/rows"
    ;;
esac
