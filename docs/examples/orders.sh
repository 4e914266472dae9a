#!/bin/bash
# eventloom from psql. docs/drivers.md describes the commands. Connects as PGHOST etc. say.
set -eu

attempts=10

# Runs the SQL on standard input. An argument name=value is there as :'name', safely quoted.
# Exits with 2 if the connection fails, and with 3 after an error, whose SQLSTATE it prints.
query() {
	psql -XqAt --field-separator=' ' --set=ON_ERROR_STOP=1 --set=VERBOSITY=verbose "${@/#/--set=}"
}

add_once() {
	query tenant="$1" order="$2" command_id="$3" sku="$4" <<-'SQL'
		SELECT eventloom.stream_version(:'order', tenant => eventloom.set_tenant(:'tenant'))
		    AS version \gset
		-- Your decision goes here.
		SELECT CASE WHEN was_idempotent_replay THEN 'retried' ELSE 'stored' END, stream_version
		FROM eventloom.append(eventloom.set_tenant(:'tenant'), :'order', :version, :'command_id',
		    jsonb_build_object('type', 'ItemAdded', 'data', jsonb_build_object('sku', :'sku')));
	SQL
}

# Every attempt carries the same command id, so at most one of them stores the event.
add() {
	local attempt output status
	for ((attempt = 0; attempt < attempts; attempt++)); do
		output=$(add_once "$@" 2>&1) && status=0 || status=$?
		case $status:$output in
		0:*) echo "$output" && return ;;
		3:ERROR:\ \ LM001:*) echo "conflict $(sed -n 's/^DETAIL:  //p' <<<"$output")" ;;
		2:* | 3:ERROR:\ \ 57014:* | 3:ERROR:\ \ 55P03:*) # a lost connection or a timeout
			echo "no answer" && sleep "0.$attempt" ;;
		*) echo "$output" >&2 && return 1 ;;
		esac
	done
	echo "gave up" >&2 && return 1
}

# The scope ends with the transaction, so a pooler gets its connection back without one.
count() {
	for tenant in "$@"; do
		query tenant="$tenant" <<-'SQL'
			BEGIN;
			SELECT eventloom.set_tenant(:'tenant') \gset
			SELECT :'tenant', count(*) FROM eventloom.events;
			COMMIT;
		SQL
	done
}

# The ids of the events at both ends of the page show whether those are still in the log.
consume_page() {
	query tenant="$1" <<-'SQL'
		SELECT saved AS after,
		    quote_nullable((SELECT event_id FROM eventloom.read_log(0, 1, saved, backward => true))) AS after_id
		FROM eventloom.checkpoint('mailer', 1, tenant => eventloom.set_tenant(:'tenant')) saved \gset
		SELECT eventloom.wait_for_events(:after, '5 s', after_event_id => :after_id,
		    tenant => eventloom.set_tenant(:'tenant')) AS head \gset
		SELECT count(*) > 0 AS has_events, max(tenant_offset) AS last, max(event_id::text) AS last_id
		FROM eventloom.read_log(:after, 1, :after + 1000, backward => true, after_event_id => :after_id,
		    tenant => eventloom.set_tenant(:'tenant')) \gset
		\if :has_events
		    -- Your handler goes here.
		    SELECT tenant_offset, data->>'sku'
		    FROM eventloom.read_log(:after, up_to => :last, tenant => eventloom.set_tenant(:'tenant'));
		    -- The wait returns at once, and undoes the save if the page has left the log.
		    SELECT eventloom.wait_for_events(saved, '0 s', after_event_id => :'last_id') AS head
		    FROM eventloom.save_checkpoint('mailer', 1, :after, :last,
		        tenant => eventloom.set_tenant(:'tenant')) saved \gset
		\endif
	SQL
}

# At least once: after a crash, the last page comes again.
consume() {
	local error
	while true; do
		error=$(consume_page "$1" 2>&1 >&3) && continue
		case $error in
		ERROR:\ \ LM008:* | ERROR:\ \ LM011:*) echo "rewound" ;; # the checkpoint or the log went back
		*) echo "$error" >&2 && return 1 ;;
		esac
	done 3>&1
}

case ${1-} in
add) add "${@:2}" ;;
count) count "${@:2}" ;;
consume) consume "${@:2}" ;;
*) echo "usage: $0 add|count|consume ..." >&2 && exit 2 ;;
esac
