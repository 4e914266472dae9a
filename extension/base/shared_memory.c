/*
 * shared_memory.c
 *		Named regions of shared memory that need no preloading.
 *
 * Only a handle is taken from the server's small reserve of fixed shared
 * memory. The region is a pinned dynamic segment, which lasts until the server
 * stops or recovers from a crash. AddinShmemInitLock serializes creation.
 */
#include "postgres.h"

#include "storage/condition_variable.h"
#include "storage/dsm.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

#include "base/shared_memory.h"

/*
 * A process that exits while it sleeps on a condition variable takes itself off
 * the variable's queue late, when the region is no longer mapped. Do it now.
 */
static void
before_unmapping(dsm_segment *segment, Datum arg)
{
	ConditionVariableCancelSleep();
}

void *
shared_memory_attach(const char *name, const char *layout, Size size,
					 void (*initialize)(void *region))
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	char key[SHMEM_INDEX_KEYSIZE];
	dsm_handle *handle;
	dsm_segment *segment;
	bool found;

	snprintf(key, sizeof(key), "eventloom %s %s", layout, name);

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	handle = ShmemInitStruct(key, sizeof(dsm_handle), &found);
	if (!found)
		*handle = DSM_HANDLE_INVALID;

	if (*handle == DSM_HANDLE_INVALID)
	{
		segment = dsm_create(size, 0);
		memset(dsm_segment_address(segment), 0, size);
		if (initialize != NULL)
			initialize(dsm_segment_address(segment));
		dsm_pin_segment(segment);
		*handle = dsm_segment_handle(segment);
	}
	else
		segment = dsm_attach(*handle);
	LWLockRelease(AddinShmemInitLock);

	if (segment == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("could not map shared memory region \"%s\"", key)));
	dsm_pin_mapping(segment);
	on_dsm_detach(segment, before_unmapping, (Datum) 0);
	MemoryContextSwitchTo(caller);
	return dsm_segment_address(segment);
}
