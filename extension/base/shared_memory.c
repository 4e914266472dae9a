/*
 * shared_memory.c
 *		Named regions of shared memory, with or without preloading.
 *
 * A preloaded library has its regions in the server's fixed shared memory.
 * Otherwise a region is a pinned dynamic segment, which lasts until the server
 * stops or recovers from a crash, and only its handle is taken from the spare
 * fixed memory. Either can be lacking: a lock table that has once overflowed
 * keeps all the spare memory. AddinShmemInitLock serializes creation.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/condition_variable.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/shared_memory.h"

#define RETRY_MILLISECONDS 1000

static SharedRegion *reserved;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static void *
find_fixed_memory(const SharedRegion *region, Size size, bool *found)
{
	char key[SHMEM_INDEX_KEYSIZE];

	snprintf(key, sizeof(key), "eventloom %s %s", region->layout, region->name);
	return ShmemInitStruct(key, size, found);
}

static void *
initialize(const SharedRegion *region, void *address)
{
	memset(address, 0, region->size);
	region->initialize(address);
	return address;
}

static void
request_reserved(void)
{
	if (next_request_hook != NULL)
		next_request_hook();
	for (SharedRegion *region = reserved; region != NULL; region = region->next_reserved)
		RequestAddinShmemSpace(CACHELINEALIGN(region->size));
}

static void
create_reserved(void)
{
	if (next_startup_hook != NULL)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	for (SharedRegion *region = reserved; region != NULL; region = region->next_reserved)
	{
		bool found;

		region->address = find_fixed_memory(region, region->size, &found);
		if (!found)
			initialize(region, region->address);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
shared_memory_reserve(SharedRegion *region)
{
	if (!process_shared_preload_libraries_in_progress)
		return;
	if (reserved == NULL)
	{
		next_request_hook = shmem_request_hook;
		shmem_request_hook = request_reserved;
		next_startup_hook = shmem_startup_hook;
		shmem_startup_hook = create_reserved;
	}
	region->next_reserved = reserved;
	reserved = region;
}

/*
 * A process that exits while it sleeps on a condition variable takes itself off
 * the variable's queue late, when the region is no longer mapped. Do it now.
 */
static void
before_unmapping(dsm_segment *segment, Datum arg)
{
	ConditionVariableCancelSleep();
}

static void
map_segment(SharedRegion *region)
{
	dsm_handle *handle;
	dsm_segment *segment;
	bool found;

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	handle = find_fixed_memory(region, sizeof(dsm_handle), &found);
	if (!found)
		*handle = DSM_HANDLE_INVALID;

	if (*handle == DSM_HANDLE_INVALID)
	{
		segment = dsm_create(region->size, 0);
		initialize(region, dsm_segment_address(segment));
		dsm_pin_segment(segment);
		*handle = dsm_segment_handle(segment);
	}
	else
		segment = dsm_attach(*handle);
	if (segment == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("could not map the segment")));

	on_dsm_detach(segment, before_unmapping, (Datum) 0);
	dsm_pin_mapping(segment);
	region->address = dsm_segment_address(segment);
	LWLockRelease(AddinShmemInitLock);
}

/* Takes the current error off the stack, and logs the first one of each region. */
static void
note_failure(SharedRegion *region)
{
	ErrorData *error = CopyErrorData();

	FlushErrorState();
	if (region->failed_at == 0)
		ereport(LOG_SERVER_ONLY,
				(errcode(error->sqlerrcode),
				 errmsg("eventloom continues without shared memory for \"%s\": %s", region->name,
						error->message),
				 errhint("Add eventloom to shared_preload_libraries to reserve it.")));
	FreeErrorData(error);
	region->failed_at = GetCurrentTimestamp();
}

/*
 * The server reports the lack as an error, and a parallel query cannot start a
 * subtransaction to catch it. All that the attempt can leave behind is its
 * lightweight locks and a segment. No cancel is lost: the lock holds them off.
 */
static void
try_to_map_segment(SharedRegion *region)
{
	MemoryContext memory = CurrentMemoryContext;
	ResourceOwner caller = CurrentResourceOwner;
	ResourceOwner attempt = ResourceOwnerCreate(NULL, "eventloom shared memory");
	uint32 holdoffs = InterruptHoldoffCount;

	CurrentResourceOwner = attempt;
	PG_TRY();
	{
		map_segment(region);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(memory);
		LWLockReleaseAll();
		pgstat_report_wait_end();
		ResourceOwnerRelease(attempt, RESOURCE_RELEASE_BEFORE_LOCKS, false, false);
		CurrentResourceOwner = caller;
		InterruptHoldoffCount = holdoffs;
		note_failure(region);
	}
	PG_END_TRY();
	CurrentResourceOwner = caller;
	ResourceOwnerDelete(attempt);
}

void *
shared_memory_try_attach(SharedRegion *region)
{
	if (region->address == NULL &&
		TimestampDifferenceExceeds(region->failed_at, GetCurrentTimestamp(), RETRY_MILLISECONDS))
		try_to_map_segment(region);
	return region->address;
}

void *
shared_memory_attach(SharedRegion *region)
{
	void *address = shared_memory_try_attach(region);

	if (address != NULL)
		return address;
	return initialize(region, MemoryContextAlloc(TopMemoryContext, region->size));
}
