#!/bin/sh
# Builds the PGXN archive: the files that git tracks, as they are now, and a generated META.json.
# Prints the archive's path. `make dist` runs it.
set -eu

version=${1:?usage: dist.sh VERSION DIRECTORY}
output=${2:?usage: dist.sh VERSION DIRECTORY}
cd "$(dirname "$0")/../.."

json_string() {
	printf '"%s"' "$(printf '%s' "$1" | sed 's/["\\]/\\&/g')"
}

abstract_of() {
	json_string "$(sed -n "/^comment = /{s/^comment = '\(.*\)'/\1/; s/''/'/g; p;}" "$1")"
}

# One entry for each control file, or template of one.
provides() {
	separator=
	for control in $(git ls-files '*.control' '*.control.in'); do
		name=${control##*/}
		printf '%b    "%s": {\n' "$separator" "${name%%.*}"
		printf '      "abstract": %s,\n' "$(abstract_of "$control")"
		printf '      "file": "%s",\n      "docfile": "README.md",\n' "$control"
		printf '      "version": "%s"\n    }' "$version"
		separator=',\n'
	done
}

# PGXN wants a URL here, so without one the description has to do.
resources() {
	if [ -n "${HOMEPAGE:-}" ]; then printf '"homepage": %s' "$(json_string "$HOMEPAGE")"; fi
}

if [ ! -e .git ]; then
	echo "make dist needs a git checkout" >&2
	exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cat >"$scratch/META.json" <<EOF
{
  "name": "eventloom",
  "abstract": $(abstract_of eventloom.control),
  "description": "The manual begins in README.md. The security policy is SECURITY.md.",
  "version": "$version",
  "maintainer": $(json_string "$MAINTAINER"),
  "license": "postgresql",
  "provides": {
$(provides)
  },
  "prereqs": {"runtime": {"requires": {"PostgreSQL": "15.0.0", "plpgsql": 0}}},
  "resources": {$(resources)},
  "tags": ["event store", "event sourcing", "multi-tenancy", "outbox", "projections"],
  "meta-spec": {"version": "1.0.0"}
}
EOF

# A commit of the uncommitted changes, if there are any. It moves no branch and no stash.
changes=$(git stash create)
if [ -n "$changes" ]; then echo "The archive includes uncommitted changes." >&2; fi

archive=$output/eventloom-$version.zip
mkdir -p "$output"
git archive --format=zip --prefix="eventloom-$version/" --add-file="$scratch/META.json" \
	--output="$archive" "${changes:-HEAD}"
echo "$archive"
