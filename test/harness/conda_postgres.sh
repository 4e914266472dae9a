#!/bin/sh
# Prints the path of pg_config for one major version of PostgreSQL from conda-forge, after
# installing it in the user's cache directory if it is not there. Needs micromamba.
#
#   make test PG_CONFIG=$(test/harness/conda_postgres.sh 18)
set -eu

major=${1:?usage: conda_postgres.sh MAJOR}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/eventloom
prefix=$cache/pg$major

mkdir -p "$cache"
exec 9>"$prefix.lock"
flock 9
if [ ! -e "$prefix/complete" ]; then
	echo "Installing PostgreSQL $major from conda-forge in $prefix" >&2
	rm -rf "$prefix"
	micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
		"postgresql=$major" >&2
	touch "$prefix/complete"
fi
echo "$prefix/bin/pg_config"
