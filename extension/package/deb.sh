#!/bin/sh
# Builds postgresql-N-eventloom, a Debian package of what `make install` installs and the manual,
# for the PostgreSQL that PG_CONFIG names. Prints the package's path. `make deb` runs it.
set -eu
umask 022

version=${1:?usage: deb.sh VERSION DIRECTORY}
output=${2:?usage: deb.sh VERSION DIRECTORY}
pg_config=$(command -v "${PG_CONFIG:-pg_config}") || {
	echo "${PG_CONFIG:-pg_config} not found" >&2
	exit 1
}
pg_config=$(realpath --no-symlinks "$pg_config")
cd "$(dirname "$0")/../.."

major=$("$pg_config" --pkglibdir | sed -En 's,^/usr/lib/postgresql/([0-9]+)/lib$,\1,p')
if [ -z "$major" ]; then
	echo "$pg_config is not from a Debian package; use /usr/lib/postgresql/N/bin/pg_config" >&2
	exit 1
fi
package=postgresql-$major-eventloom
architecture=$(dpkg --print-architecture)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/debian/$package

# In a clean copy, because objects in the checkout may be for another PostgreSQL.
install_extension() {
	cp -R --parents Makefile eventloom.control extension test/harness/targets.mk "$scratch"
	for goal in clean install; do
		MAKEFLAGS='' make --silent --directory="$scratch" --jobs="$(nproc)" "$goal" \
			PG_CONFIG="$pg_config" DESTDIR="$tree" >&2
	done
	find "$tree" -name '*.so' -exec strip --strip-unneeded {} + -exec chmod 644 {} +
}

install_manual() {
	manual=$tree/usr/share/doc/$package
	mkdir -p "$manual"
	cp -R --no-preserve=mode README.md SECURITY.md docs "$manual"
	find "$manual" -name __pycache__ -prune -exec rm -r {} +
	find "$manual" \( -name '*.sh' -o -name '*.py' -o -name '*.mjs' \) -exec chmod 755 {} +
	install -m 644 LICENSE "$manual/copyright"
	printf '%s (%s-1) unstable; urgency=medium\n\n  * Release %s.\n\n -- %s  %s\n' \
		"$package" "$version" "$version" "$MAINTAINER" \
		"$(date -Ru -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")" | gzip -9n >"$manual/changelog.Debian.gz"
}

# dpkg-shlibdeps wants to run in a source package.
library_dependencies() (
	cd "$scratch"
	mkdir -p "$tree/DEBIAN"
	printf 'Source: eventloom\n\nPackage: %s\nArchitecture: any\n' "$package" >debian/control
	find "$tree" -name '*.so' -exec dpkg-shlibdeps -O {} + >dependencies
	sed -n 's/^shlibs:Depends=//p' dependencies
)

install_extension
install_manual
libraries=$(library_dependencies)
(cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$tree/DEBIAN/md5sums"
cat >"$tree/DEBIAN/control" <<EOF
Package: $package
Version: $version-1
Architecture: $architecture
Maintainer: $MAINTAINER
Installed-Size: $(du -sk --apparent-size "$tree/usr" | cut -f 1)
Depends: postgresql-$major, $libraries
Section: database
Priority: optional
Homepage: ${HOMEPAGE:-file:///usr/share/doc/$package/README.md}
Description: multi-tenant event store for PostgreSQL $major
 eventloom makes a database an event store that is called in SQL. Each tenant's
 events are numbered in commit order without gaps, and row-level security keeps
 tenants apart.
 .
 The manual and the security policy, SECURITY.md, are in
 /usr/share/doc/$package.
EOF

file=$output/${package}_$version-1_$architecture.deb
mkdir -p "$output"
dpkg-deb --root-owner-group -Zxz --build "$tree" "$file" >/dev/null
echo "$file"
