/*
 * positions.h
 *		The map from another store's positions to the offsets they were imported at.
 */
#ifndef EVENTLOOM_POSITIONS_H
#define EVENTLOOM_POSITIONS_H

#include "utils/snapshot.h"

typedef struct ImportedPosition
{
	int64 position;
	int64 tenant_offset;
} ImportedPosition;

/* Records ascending positions, above all earlier ones, that have consecutive offsets. */
extern void positions_record(const text *tenant, const int64 *positions, int count,
							 int64 first_offset);

/* Finds the last imported position at or before `position`. */
extern bool positions_find(const text *tenant, Snapshot snapshot, int64 position,
						   ImportedPosition *found);

/* How many events the tenant has imported. The caller holds its lock. */
extern int64 positions_count(const text *tenant);

#endif
