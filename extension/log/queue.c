/*
 * queue.c
 *		The transaction's commands that wait for its commit.
 *
 * The commands are records in a spill, in the order of the calls. All links are in
 * the records, so memory holds only an entry for each tenant and two bounded
 * arrays of hash buckets. A record is in three chains, which run backward: its
 * tenant's, its stream's bucket and its append id's bucket.
 *
 * A record that has been taken stays, marked with the subtransaction that took it.
 * If that is rolled back, the mark no longer counts and the record waits again. So
 * a tenant's waiting records are always the last of its chain.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/name.h"
#include "base/spill.h"
#include "log/queue.h"

#define FIRST_BUCKETS 16
#define MAX_BUCKETS (256 * 1024)

/* Of a record in the spill. The first is not at 0, which stands for none. */
typedef uint64 Position;
#define FIRST_POSITION 8

typedef enum Key
{
	KEY_STREAM,
	KEY_APPEND_ID,
	KEYS
} Key;

typedef struct TenantQueue
{
	char name[MAX_TENANT_BYTES + 1];
	Position last;
	bool being_taken;
} TenantQueue;

/* The bytes of its keys follow it, and then those of the command. */
typedef struct Record
{
	TenantQueue *tenant;
	Position previous; /* of the tenant */
	Position next;	   /* the same; out of date in the tenant's last record */
	Position previous_in_bucket[KEYS];
	uint32 hashes[KEYS];
	uint32 key_sizes[KEYS]; /* 0 if there is no append id */
	uint32 command_size;
	TransactionId taken_by;
	Forecast forecast;
} Record;

/* Where the queue ended before a savepoint first added to it. */
typedef struct Savepoint
{
	int level;
	Position end;
	struct Savepoint *outer;
} Savepoint;

typedef struct Queue
{
	MemoryContext memory;
	Spill *spill;
	HTAB *tenants;
	Savepoint *savepoint;
	Position end;
	Position linked_end; /* beyond `end` while chains lead to records that were rolled back */
	Position *buckets;	 /* for each key, bucket_count of them */
	int bucket_count;
	int64 record_count;
} Queue;

static Queue *queue;

static Record
read_record(Position position)
{
	Record record;

	CHECK_FOR_INTERRUPTS();
	spill_read(queue->spill, position, &record, sizeof(record));
	return record;
}

#define WRITE_FIELD(position, field, value) \
	spill_write(queue->spill, (position) + offsetof(Record, field), value, \
				sizeof(((Record *) NULL)->field))

/* With KEYS, the start of the command. */
static Position
key_start(Position position, const Record *record, Key key)
{
	position += sizeof(Record);
	for (Key earlier = 0; earlier < key; earlier++)
		position += record->key_sizes[earlier];
	return position;
}

/* Records are aligned, so that no field lies in two pages and could be half written. */
static Position
record_end(Position position, const Record *record)
{
	return TYPEALIGN64(8, key_start(position, record, KEYS) + record->command_size);
}

static bool
is_waiting(const Record *record)
{
	return !TransactionIdIsCurrentTransactionId(record->taken_by);
}

static uint32
key_hash(const TenantQueue *tenant, const text *name)
{
	return hash_combine(murmurhash32((uint32) (uintptr_t) tenant), name_hash(name));
}

static Position *
bucket(Key key, uint32 hash)
{
	return &queue->buckets[key * queue->bucket_count + hash % queue->bucket_count];
}

/* Takes the rolled-back records out of the chains. A rollback itself must not read a file. */
static void
unlink_removed(void)
{
	for (Position position = queue->end; position < queue->linked_end;)
	{
		Record record = read_record(position);

		if (record.previous < queue->end)
			record.tenant->last = record.previous;
		for (Key key = 0; key < KEYS && queue->buckets != NULL; key++)
			if (record.key_sizes[key] > 0 && record.previous_in_bucket[key] < queue->end)
				*bucket(key, record.hashes[key]) = record.previous_in_bucket[key];
		position = record_end(position, &record);
		queue->record_count--;
	}
	queue->linked_end = queue->end;
}

static void
link_in_buckets(Position position, Record *record)
{
	for (Key key = 0; key < KEYS; key++)
		if (record->key_sizes[key] > 0)
		{
			record->previous_in_bucket[key] = *bucket(key, record->hashes[key]);
			*bucket(key, record->hashes[key]) = position;
		}
}

/* If this fails, there are no buckets, and the next use begins again. */
static void
build_buckets(void)
{
	Position *buckets =
		MemoryContextAllocZero(queue->memory, sizeof(Position) * KEYS * queue->bucket_count);

	queue->buckets = buckets;
	PG_TRY();
	{
		for (Position position = FIRST_POSITION; position < queue->end;)
		{
			Record record = read_record(position);

			link_in_buckets(position, &record);
			WRITE_FIELD(position, previous_in_bucket, record.previous_in_bucket);
			position = record_end(position, &record);
		}
	}
	PG_CATCH();
	{
		queue->buckets = NULL;
		pfree(buckets);
		PG_RE_THROW();
	}
	PG_END_TRY();
}

static void
prepare_buckets(void)
{
	if (queue->buckets != NULL && queue->record_count > queue->bucket_count &&
		queue->bucket_count < MAX_BUCKETS)
	{
		pfree(queue->buckets);
		queue->buckets = NULL;
		queue->bucket_count = Min(queue->bucket_count * 16, MAX_BUCKETS);
	}
	if (queue->buckets == NULL)
		build_buckets();
}

/* Every use of the chains begins here. */
static TenantQueue *
find_tenant(const text *tenant, HASHACTION action)
{
	char name[MAX_TENANT_BYTES + 1];
	TenantQueue *entry;
	bool found;

	if (queue == NULL)
		return NULL;
	unlink_removed();
	text_to_cstring_buffer(tenant, name, sizeof(name));
	entry = hash_search(queue->tenants, name, action, &found);
	if (entry != NULL && !found)
	{
		entry->last = 0;
		entry->being_taken = false;
	}
	return entry;
}

static void
create_queue(void)
{
	MemoryContext memory =
		AllocSetContextCreate(TopTransactionContext, "eventloom queue", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);
	HASHCTL tenants = {
		.keysize = MAX_TENANT_BYTES + 1, .entrysize = sizeof(TenantQueue), .hcxt = memory};
	Queue *created = palloc(sizeof(Queue));

	*created = (Queue){
		memory,
		spill_create(),
		hash_create("eventloom queue", 4, &tenants, HASH_ELEM | HASH_STRINGS | HASH_CONTEXT),
		.end = FIRST_POSITION,
		.linked_end = FIRST_POSITION,
		.bucket_count = FIRST_BUCKETS};
	MemoryContextSwitchTo(caller);
	queue = created;
}

static void
note_savepoint(void)
{
	int level = GetCurrentTransactionNestLevel();
	Savepoint *savepoint;

	if (level == 1 || (queue->savepoint != NULL && queue->savepoint->level == level))
		return;
	savepoint = MemoryContextAlloc(queue->memory, sizeof(Savepoint));
	*savepoint = (Savepoint){level, queue->end, queue->savepoint};
	queue->savepoint = savepoint;
}

void
queue_add(const Queued *queued, Forecast forecast)
{
	const text *keys[KEYS] = {queued->command.entries->stream, queued->command.append_id};
	Record record = {.forecast = forecast};
	StringInfoData command;
	Position position;

	if (queue == NULL)
		create_queue();
	record.tenant = find_tenant(queued->command.tenant, HASH_ENTER);
	record.previous = record.tenant->last;
	prepare_buckets();
	note_savepoint();
	position = queue->end;

	/* All that can fail comes first, and leaves only bytes that nothing leads to. */
	initStringInfo(&command);
	queued_encode(queued, &command);
	record.command_size = command.len;
	for (Key key = 0; key < KEYS; key++)
		if (keys[key] != NULL)
		{
			record.hashes[key] = key_hash(record.tenant, keys[key]);
			record.key_sizes[key] = VARSIZE_ANY_EXHDR(keys[key]);
			record.previous_in_bucket[key] = *bucket(key, record.hashes[key]);
		}
	spill_write(queue->spill, position, &record, sizeof(record));
	for (Key key = 0; key < KEYS; key++)
		if (keys[key] != NULL)
			spill_write(queue->spill, key_start(position, &record, key), VARDATA_ANY(keys[key]),
						record.key_sizes[key]);
	spill_write(queue->spill, key_start(position, &record, KEYS), command.data, command.len);
	if (record.previous != 0)
		WRITE_FIELD(record.previous, next, &position);
	pfree(command.data);

	link_in_buckets(position, &record);
	record.tenant->last = position;
	queue->end = queue->linked_end = record_end(position, &record);
	queue->record_count++;
}

static bool
has_key(Position position, const Record *record, Key key, const text *name)
{
	char bytes[MAX_STREAM_BYTES];

	spill_read(queue->spill, key_start(position, record, key), bytes, record->key_sizes[key]);
	return name_equals_bytes(name, bytes, record->key_sizes[key]);
}

/* The last record with the key, if it waits; otherwise 0. */
static Position
find_waiting(const text *tenant_name, Key key, const text *name, Record *record)
{
	TenantQueue *tenant = find_tenant(tenant_name, HASH_FIND);
	uint32 hash;

	if (tenant == NULL)
		return 0;
	prepare_buckets();
	hash = key_hash(tenant, name);
	for (Position position = *bucket(key, hash); position != 0;
		 position = record->previous_in_bucket[key])
	{
		*record = read_record(position);
		if (record->hashes[key] == hash && record->tenant == tenant &&
			has_key(position, record, key, name))
			return is_waiting(record) ? position : 0;
	}
	return 0;
}

static void
read_command(Position position, const Record *record, text *tenant, Queued *queued)
{
	char *bytes = palloc(record->command_size);

	spill_read(queue->spill, key_start(position, record, KEYS), bytes, record->command_size);
	queued_decode(queued, tenant, bytes);
}

bool
queue_find_stream(const text *tenant, const text *stream, Forecast *forecast)
{
	Record record;

	if (find_waiting(tenant, KEY_STREAM, stream, &record) == 0)
		return false;
	*forecast = record.forecast;
	return true;
}

bool
queue_find_append_id(text *tenant, const text *append_id, Queued *queued)
{
	Record record;
	Position position = find_waiting(tenant, KEY_APPEND_ID, append_id, &record);

	if (position != 0)
		read_command(position, &record, tenant, queued);
	return position != 0;
}

static int
compare_tenants(const ListCell *a, const ListCell *b)
{
	return name_compare(lfirst(a), lfirst(b));
}

List *
queue_tenants(void)
{
	List *tenants = NIL;
	List *entries = NIL;
	HASH_SEQ_STATUS scan;
	TenantQueue *entry;
	ListCell *cell;

	if (queue == NULL)
		return NIL;
	unlink_removed();
	hash_seq_init(&scan, queue->tenants);
	while ((entry = hash_seq_search(&scan)) != NULL)
		if (entry->last != 0)
			entries = lappend(entries, entry);
	foreach(cell, entries)
	{
		Record last = read_record(((TenantQueue *) lfirst(cell))->last);

		if (is_waiting(&last))
			tenants = lappend(tenants, cstring_to_text(last.tenant->name));
	}
	list_sort(tenants, compare_tenants);
	return tenants;
}

static Position
first_waiting(const TenantQueue *tenant)
{
	Position first = 0;

	for (Position position = tenant->last; position != 0;)
	{
		Record record = read_record(position);

		if (!is_waiting(&record))
			break;
		first = position;
		position = record.previous;
	}
	return first;
}

/* Commands that `store` adds are left waiting. */
static void
take_from(Position position, Position last, text *tenant, void (*store)(Queued *queued))
{
	TransactionId taker = GetCurrentTransactionId();
	MemoryContext memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom command", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);

	while (position != 0)
	{
		Record record = read_record(position);
		Queued queued;

		read_command(position, &record, tenant, &queued);
		WRITE_FIELD(position, taken_by, &taker);
		store(&queued);
		MemoryContextReset(memory);
		position = position != last ? record.next : 0;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(memory);
}

void
queue_take(const text *tenant, void (*store)(Queued *queued))
{
	TenantQueue *entry = find_tenant(tenant, HASH_FIND);
	Position first = entry != NULL && !entry->being_taken ? first_waiting(entry) : 0;

	if (first == 0)
		return;
	entry->being_taken = true;
	PG_TRY();
	{
		take_from(first, entry->last, (text *) tenant, store);
	}
	PG_FINALLY();
	{
		entry->being_taken = false;
	}
	PG_END_TRY();
}

bool
queue_is_in_use(void)
{
	return queue != NULL;
}

void
queue_close(void)
{
	if (queue != NULL)
		spill_close(queue->spill);
	queue = NULL;
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	Savepoint *savepoint = queue != NULL ? queue->savepoint : NULL;

	if ((event != SUBXACT_EVENT_ABORT_SUB && event != SUBXACT_EVENT_COMMIT_SUB) ||
		savepoint == NULL || savepoint->level != GetCurrentTransactionNestLevel())
		return;
	if (event == SUBXACT_EVENT_ABORT_SUB)
		queue->end = savepoint->end;
	else if (--savepoint->level > (savepoint->outer != NULL ? savepoint->outer->level : 1))
		return; /* it now stands for its parent, which had added nothing */
	queue->savepoint = savepoint->outer;
	pfree(savepoint);
}

/* Its memory and its file go with the transaction. */
static void
on_transaction(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT)
		queue = NULL;
}

void
queue_init(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
