/*
 * projections.h
 *		The registered projections that have a handler, as last committed.
 */
#ifndef EVENTLOOM_PROJECTIONS_H
#define EVENTLOOM_PROJECTIONS_H

#include "nodes/pg_list.h"

typedef enum ProjectionMode
{
	PROJECTION_ASYNC,
	PROJECTION_INLINE,
	PROJECTION_MODE_COUNT
} ProjectionMode;

typedef struct Projection
{
	text *name;
	int32 version;
	text *handler; /* qualified and quoted */
	text **types;
	int type_count; /* 0: all types */
	Oid owner;		/* InvalidOid if that role was dropped under release 0.1.0 */
	char *search_path;
} Projection;

/* Cached: cheap enough for every append. */
extern bool projections_exist(ProjectionMode mode);

/* By name and version, in the current memory context. */
extern List *projections_list(ProjectionMode mode);
extern Projection *projections_find(ProjectionMode mode, const text *name, int32 version);

#endif
