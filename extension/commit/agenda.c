/*
 * agenda.c
 *		For each projection, and for the timers, the tenants that may have work now.
 *
 * All databases share one pool of entries under one lock. An entry is in its list's
 * chain and in a hash chain. Links are numbers, because each process may map the
 * memory elsewhere. When the pool is empty, the longest list loses half its entries.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/lwlock.h"
#include "utils/timestamp.h"

#include "base/shared_memory.h"
#include "commit/agenda.h"

#define LISTS 2048
#define ENTRIES 16384

/* A list that nobody has opened for this long is given up when another is made. */
#define DISUSE (600 * USECS_PER_SEC)

/* If a visitor dies, others come back to its tenant after this. */
#define TAKEN_FOR USECS_PER_SEC

/* The number of an entry, from 1; or 0. */
typedef uint16 Link;

typedef struct Entry
{
	Link next; /* in the list, or among the free */
	Link previous;
	Link next_in_bucket;
	uint16 bucket;
	uint16 list;
	bool awaits_post; /* which ends the wait for not_before */
	TimestampTz not_before;
	Visit visit;
} Entry;

typedef struct WorkList
{
	AgendaKey key;
	Oid store;
	WakeupTopic topic;
	Link first;
	Link last;
	int length;
	TimestampTz opened;
	TimestampTz lost;
	TimestampTz worker_requested;
	Upkeep upkeep;
} WorkList;

typedef struct Agenda
{
	LWLock lock;
	TimestampTz clock;
	int list_count;
	int entries_used;
	Link free;
	Oid databases[LISTS]; /* of the lists; none for one that is free */
	WorkList lists[LISTS];
	Link buckets[ENTRIES];
	Entry entries[ENTRIES + 1];
} Agenda;

static Agenda *agenda;

static void
initialize(void *address)
{
	LWLockInitialize(&((Agenda *) address)->lock, LWLockNewTrancheId());
}

static SharedRegion region = {"agenda", "0.2.0", sizeof(Agenda), initialize};

void
agenda_init(void)
{
	shared_memory_reserve(&region);
}

bool
agenda_attach(void)
{
	if (agenda == NULL)
		agenda = shared_memory_try_attach(&region);
	return region.address != NULL;
}

AgendaKey
agenda_key(const text *name, int32 version)
{
	return hash_bytes_extended((const unsigned char *) VARDATA_ANY(name),
							   (int) VARSIZE_ANY_EXHDR(name), (uint32) version) |
		   UINT64CONST(1) << 63;
}

/* The time, but never the same twice and never going back. */
static TimestampTz
tick(void)
{
	TimestampTz now = GetCurrentTimestamp();

	return agenda->clock = Max(agenda->clock + 1, now);
}

static WorkList *
find_list(Oid database, AgendaKey key)
{
	for (int i = 0; i < agenda->list_count; i++)
		if (agenda->databases[i] == database && agenda->lists[i].key == key)
			return &agenda->lists[i];
	return NULL;
}

/* The lock is held afterwards, whether or not the list exists. */
static WorkList *
lock_list(AgendaKey key, LWLockMode mode)
{
	if (agenda == NULL)
		agenda = shared_memory_attach(&region);
	LWLockAcquire(&agenda->lock, mode);
	return find_list(MyDatabaseId, key);
}

static void
unlock(void)
{
	LWLockRelease(&agenda->lock);
}

static uint16
bucket_of(const WorkList *list, const char *tenant)
{
	return hash_combine(murmurhash32((uint32) (list - agenda->lists)),
						hash_bytes((const unsigned char *) tenant, (int) strlen(tenant))) %
		   ENTRIES;
}

static Entry *
entry_at(Link link)
{
	return link != 0 ? &agenda->entries[link] : NULL;
}

static Entry *
find_entry(const WorkList *list, const char *tenant)
{
	Entry *entry = list != NULL ? entry_at(agenda->buckets[bucket_of(list, tenant)]) : NULL;

	while (entry != NULL &&
		   (&agenda->lists[entry->list] != list || strcmp(entry->visit.tenant, tenant) != 0))
		entry = entry_at(entry->next_in_bucket);
	return entry;
}

static void
unchain(WorkList *list, const Entry *entry)
{
	*(entry->previous != 0 ? &entry_at(entry->previous)->next : &list->first) = entry->next;
	*(entry->next != 0 ? &entry_at(entry->next)->previous : &list->last) = entry->previous;
	list->length--;
}

static void
chain_last(WorkList *list, Entry *entry)
{
	Link link = (Link) (entry - agenda->entries);

	entry->next = 0;
	entry->previous = list->last;
	entry->visit.place = tick();
	*(list->last != 0 ? &entry_at(list->last)->next : &list->first) = link;
	list->last = link;
	list->length++;
}

static void
remove_entry(WorkList *list, Entry *entry)
{
	Link *link = &agenda->buckets[entry->bucket];

	while (entry_at(*link) != entry)
		link = &entry_at(*link)->next_in_bucket;
	unchain(list, entry);
	entry->next = agenda->free;
	agenda->free = *link;
	*link = entry->next_in_bucket;
}

static void
cut_list(WorkList *list, int length)
{
	while (list->length > length)
		remove_entry(list, entry_at(list->last));
	list->lost = tick();
}

static Link
allocate_entry(void)
{
	Link link;

	if (agenda->free == 0 && agenda->entries_used < ENTRIES)
		return (Link) ++agenda->entries_used;
	if (agenda->free == 0)
	{
		WorkList *longest = agenda->lists;

		for (int i = 1; i < agenda->list_count; i++)
			if (agenda->lists[i].length > longest->length)
				longest = &agenda->lists[i];
		cut_list(longest, longest->length / 2);
	}
	link = agenda->free;
	agenda->free = entry_at(link)->next;
	return link;
}

static Entry *
enter(WorkList *list, const char *tenant)
{
	Entry *entry = find_entry(list, tenant);
	Link link;

	if (entry != NULL)
		return entry;
	link = allocate_entry();
	entry = entry_at(link);
	*entry = (Entry){.bucket = bucket_of(list, tenant),
					 .list = (uint16) (list - agenda->lists),
					 .visit = {list->key, tick()}};
	strlcpy(entry->visit.tenant, tenant, sizeof(entry->visit.tenant));
	entry->next_in_bucket = agenda->buckets[entry->bucket];
	agenda->buckets[entry->bucket] = link;
	chain_last(list, entry);
	return entry;
}

/* A free slot, or else the one that was opened longest ago. */
static WorkList *
make_list(void)
{
	TimestampTz now = tick();
	int chosen = 0;

	for (int i = 0; i < agenda->list_count; i++)
	{
		WorkList *list = &agenda->lists[i];

		if (list->opened != 0 && now - list->opened > DISUSE && list->worker_requested == 0)
		{
			cut_list(list, 0);
			list->opened = 0;
			agenda->databases[i] = InvalidOid;
		}
		if (list->opened < agenda->lists[chosen].opened)
			chosen = i;
	}
	if (agenda->list_count < LISTS &&
		(agenda->list_count == 0 || agenda->lists[chosen].opened != 0))
		chosen = agenda->list_count++;
	agenda->databases[chosen] = MyDatabaseId;
	agenda->lists[chosen].store = InvalidOid;
	return &agenda->lists[chosen];
}

ListState
agenda_open(AgendaKey key, Oid store, WakeupTopic topic)
{
	WorkList *list = lock_list(key, LW_EXCLUSIVE);
	ListState state;

	if (list == NULL)
		list = make_list();
	if (list->store != store)
	{
		cut_list(list, 0);
		*list = (WorkList){key, store, .lost = list->lost};
	}
	list->topic = topic;
	list->opened = tick();
	state = (ListState){list->opened, list->upkeep.swept > list->lost, list->length, list->upkeep};
	unlock();
	return state;
}

void
agenda_keep_up(AgendaKey key, void (*change)(Upkeep *upkeep, const Upkeep *values),
			   const Upkeep *values)
{
	WorkList *list = lock_list(key, LW_EXCLUSIVE);

	if (list != NULL)
		change(&list->upkeep, values);
	unlock();
}

static void
post(WorkList *list, const char *tenant, bool timed)
{
	if (timed)
		list->upkeep.next_look = 0;
	if (tenant[0] == '\0')
	{
		list->lost = tick();
		list->upkeep.next_repair = 0;
	}
	else
	{
		Entry *entry = enter(list, tenant);

		entry->visit.posted = tick();
		if (entry->awaits_post)
			entry->not_before = 0;
	}
}

int
agenda_deliver(Oid database, AgendaKey key, const char *tenant, bool timed)
{
	int topics = 0;
	int first = 0;

	if (agenda == NULL)
		return 0;

	/* A list that this misses for want of the lock is swept after our commit. */
	pg_memory_barrier();
	while (first < agenda->list_count && agenda->databases[first] != database)
		first++;
	if (first == agenda->list_count)
		return 0;

	LWLockAcquire(&agenda->lock, LW_EXCLUSIVE);
	for (int i = first; i < agenda->list_count; i++)
	{
		WorkList *list = &agenda->lists[i];

		if (agenda->databases[i] == database &&
			(key == list->key || key == AGENDA_EVERY_LIST ||
			 (key == AGENDA_PROJECTIONS && list->key != AGENDA_TIMERS)))
		{
			post(list, tenant, timed);
			topics |= 1 << list->topic;
		}
	}
	unlock();
	return topics;
}

void
agenda_add(AgendaKey key, const char *tenant)
{
	WorkList *list = lock_list(key, LW_EXCLUSIVE);

	/* As a post, for a visitor that is there now may have looked before the work was due. */
	if (list != NULL)
		post(list, tenant, false);
	unlock();
}

static Entry *
next_due(Entry *entry, TimestampTz now)
{
	while (entry != NULL && entry->not_before > now)
		entry = entry_at(entry->next);
	return entry;
}

static void
put_last(WorkList *list, Entry *entry, TimestampTz not_before, bool awaits_post)
{
	entry->not_before = not_before;
	entry->awaits_post = awaits_post;
	unchain(list, entry);
	chain_last(list, entry);
}

bool
agenda_take(AgendaKey key, Visit *visit)
{
	TimestampTz now = GetCurrentTimestamp();
	WorkList *list = lock_list(key, LW_EXCLUSIVE);
	Entry *entry = list != NULL ? next_due(entry_at(list->first), now) : NULL;

	if (entry != NULL)
	{
		put_last(list, entry, now + TAKEN_FOR, false);
		*visit = entry->visit;
	}
	unlock();
	return entry != NULL;
}

int
agenda_peek(AgendaKey key, int64 after, Visit *visits, int most)
{
	TimestampTz now = GetCurrentTimestamp();
	WorkList *list = lock_list(key, LW_SHARED);
	Entry *entry = list != NULL ? entry_at(list->first) : NULL;
	int count = 0;

	for (; count < most && (entry = next_due(entry, now)) != NULL; entry = entry_at(entry->next))
		if (entry->visit.place > after)
			visits[count++] = entry->visit;
	unlock();
	return count;
}

void
agenda_look_up(Visit *visit)
{
	Entry *entry = find_entry(lock_list(visit->key, LW_SHARED), visit->tenant);

	if (entry != NULL)
		*visit = entry->visit;
	else
		visit->posted = 0;
	unlock();
}

/* The visit's entry, if the visitor has seen the commit behind its last post. */
static Entry *
find_seen_entry(const WorkList *list, const Visit *visit)
{
	Entry *entry = find_entry(list, visit->tenant);

	if (entry == NULL || entry->visit.posted != visit->posted ||
		(IsTransactionState() && IsolationUsesXactSnapshot() &&
		 visit->posted >= GetCurrentTransactionStartTimestamp()))
		return NULL;
	return entry;
}

void
agenda_drop(const Visit *visit)
{
	WorkList *list = lock_list(visit->key, LW_EXCLUSIVE);
	Entry *entry = find_seen_entry(list, visit);

	if (entry != NULL)
		remove_entry(list, entry);
	else if ((entry = find_entry(list, visit->tenant)) != NULL)
	{
		entry->not_before = 0;
		entry->visit.setback = (Setback){0};
	}
	unlock();
}

void
agenda_await_post(const Visit *visit, TimestampTz at_latest)
{
	WorkList *list = lock_list(visit->key, LW_EXCLUSIVE);
	Entry *entry = find_seen_entry(list, visit);

	if (entry != NULL)
		put_last(list, entry, at_latest, true);
	else if ((entry = find_entry(list, visit->tenant)) != NULL)
		entry->not_before = 0;
	if (entry != NULL)
		entry->visit.setback = (Setback){0};
	unlock();
}

void
agenda_return(const Visit *visit, TimestampTz not_before)
{
	WorkList *list = lock_list(visit->key, LW_EXCLUSIVE);

	if (list != NULL)
	{
		Entry *entry = enter(list, visit->tenant);

		entry->visit.setback = visit->setback;
		put_last(list, entry, not_before, false);
	}
	unlock();
}

TimestampTz
agenda_next_time(AgendaKey key)
{
	TimestampTz now = GetCurrentTimestamp();
	WorkList *list = lock_list(key, LW_SHARED);
	TimestampTz time = DT_NOEND;

	for (Link link = list != NULL ? list->first : 0; link != 0 && time > now;
		 link = entry_at(link)->next)
		time = Min(time, entry_at(link)->not_before);
	unlock();
	return time;
}

void
agenda_request_worker(TimestampTz at)
{
	WorkList *list = lock_list(AGENDA_TIMERS, LW_EXCLUSIVE);

	if (list != NULL)
		list->worker_requested = at;
	unlock();
}

TimestampTz
agenda_worker_requested(Oid database)
{
	TimestampTz at;
	WorkList *list;

	(void) lock_list(AGENDA_TIMERS, LW_SHARED);
	list = find_list(database, AGENDA_TIMERS);
	at = list != NULL ? list->worker_requested : 0;
	unlock();
	return at;
}
