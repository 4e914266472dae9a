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

/* Goes through a tenant's imported positions in ascending order. The caller holds its lock. */
typedef struct PositionWalk
{
	const text *tenant;
	MemoryContext memory; /* that outlasts the walk */
	struct ArrayType *batch;
	int count;
	int next;
} PositionWalk;

/* Whether the position was imported. Each call goes on after the last match. */
extern bool positions_walk_to(PositionWalk *walk, int64 position);

#endif
