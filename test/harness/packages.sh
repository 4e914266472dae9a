#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing for a job, as root or through sudo.
# On other systems it lists what is needed.
#
#   packages.sh build|server|test|drivers|package|lint|bench|PACKAGE...
#
# No cluster is created and no service is started or restarted.
set -eu

no_cluster=/etc/postgresql-common/createcluster.d/eventloom-no-cluster.conf
no_services=/usr/sbin/policy-rc.d

# Prints the packages of a group for PostgreSQL $major. One that ends in "?" is optional.
packages_of() {
	case $1 in
	build) echo gcc make libc6-dev libpq-dev "postgresql-server-dev-$major" ;;
	server) packages_of build && echo "postgresql-$major" python3 python3-psycopg ;;
	test) packages_of server && echo "postgresql-$major-pgtap" "postgresql-$major-plproxy?" \
		pgbouncer python3-pytest python3-pytest-xdist python3-hypothesis python3-yaml ;;
	drivers) echo python3-psycopg-pool npm default-jdk-headless libpostgresql-jdbc-java \
		libhikaricp-java python3-django python3-sqlalchemy python3-alembic python3-psycopg2 \
		prometheus-sql-exporter "$(promtool_package)" ;;
	package) packages_of build && echo git unzip dpkg-dev ;;
	lint) packages_of server && echo "postgresql-$major-plpgsql-check" clang-format clang-tidy \
		shellcheck python3-flake8 python3-mypy python3-pytest ;;
	bench) packages_of server && echo pgbouncer npm ;;
	*) echo "$1" ;;
	esac
}

# Older distributions have promtool only in the server's package.
promtool_package() {
	if is_available promtool; then echo promtool; else echo prometheus; fi
}

wanted() {
	for group in "$@"; do packages_of "$group"; done | tr ' ' '\n' | sort -u
}

is_installed() {
	# Node.js, Java and promtool often come from elsewhere, and Debian's packages would displace them.
	if [ "$1" = npm ] && command -v npm >/dev/null; then return 0; fi
	if [ "$1" = default-jdk-headless ] && command -v javac >/dev/null; then return 0; fi
	case $1 in promtool | prometheus) command -v promtool >/dev/null && return 0 ;; esac
	[ "$(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

is_available() {
	apt-cache policy "$1" 2>/dev/null | grep -q 'Candidate: [0-9]'
}

# The version that PG_CONFIG builds for, if Debian packaged it; else the newest installed server;
# else the distribution's own. Empty until apt has its package lists.
find_major() {
	{
		"${PG_CONFIG:-pg_config}" --pgxs 2>/dev/null || true
		printf '%s\n' /usr/lib/postgresql/*/bin/postgres | sort -rV
	} | while read -r path; do
		if [ -e "$path" ]; then echo "$path"; fi
	done | sed -En 's,^/usr/lib/postgresql/(1[5-9]|[2-9][0-9])/.*,\1,p' | head -n 1 | grep . ||
		apt-cache depends postgresql 2>/dev/null | sed -En 's/.*Depends: postgresql-([0-9]+)$/\1/p'
}

# Prints the missing packages, leaving out optional ones that the distribution does not have.
find_missing() {
	for entry in $(wanted "$@"); do
		package=${entry%\?}
		if ! is_installed "$package" && { [ "$entry" = "$package" ] || is_available "$package"; }
		then
			printf '%s ' "$package"
		fi
	done
}

as_root() {
	if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

allow_clusters_and_services() {
	as_root rm -f "$no_cluster"
	if [ -n "$own_policy" ]; then as_root rm -f "$no_services"; fi
}

forbid_clusters_and_services() {
	own_policy=
	trap allow_clusters_and_services EXIT
	trap 'exit 130' HUP INT TERM
	as_root mkdir -p "${no_cluster%/*}"
	echo 'create_main_cluster = false' | as_root tee "$no_cluster" >/dev/null
	if [ ! -e "$no_services" ]; then
		own_policy=yes
		printf '#!/bin/sh\nexit 101\n' | as_root tee "$no_services" >/dev/null
		as_root chmod 755 "$no_services"
	fi
}

# Keeps a new package's service from starting at the next boot; the tests start their own.
disable_service() {
	if [ -d /run/systemd/system ]; then
		as_root systemctl disable --now "$1"
	else
		if [ -e "/etc/init.d/$1" ]; then as_root update-rc.d "$1" disable; fi
		as_root rm -f "/etc/systemd/system/multi-user.target.wants/$1.service"
	fi
}

set -f
export LC_ALL=C

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
	major=N
	echo "This needs the equivalents of these Debian packages, for a PostgreSQL N of 15 or later:"
	wanted "$@" | sed 's/^/  /; s/?$/ (optional)/'
	exit 0
fi >&2

major=$(set +f && find_major)
if [ -n "$major" ] && [ -z "$(find_missing "$@")" ]; then exit 0; fi

exec >&2
if [ "$(id -u)" -ne 0 ] && ! command -v sudo >/dev/null; then
	echo "Packages are missing and there is no sudo. Run this as root: $0 $*"
	exit 1
fi
echo "Some packages are missing; updating apt's package lists."
as_root apt-get update -qq
major=$(set +f && find_major)
if [ "${major:-0}" -lt 15 ]; then
	echo "eventloom needs PostgreSQL 15 or later, and this system's apt has ${major:-none}."
	echo "The PostgreSQL project's own apt repository has newer versions."
	exit 1
fi

missing=$(find_missing "$@")
echo "Installing with apt-get: $missing"
forbid_clusters_and_services
# shellcheck disable=SC2086 # one argument for each package
as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
	apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=300 $missing
for package in $missing; do
	case $package in pgbouncer | prometheus | prometheus-sql-exporter) disable_service "$package" ;; esac
done
