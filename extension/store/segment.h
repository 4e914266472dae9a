/*
 * segment.h
 *		A stretch of one tenant's events as a row of eventloom.archive_segments.
 */
#ifndef EVENTLOOM_SEGMENT_H
#define EVENTLOOM_SEGMENT_H

#include "store/event.h"

typedef struct SegmentRow
{
	const text *tenant;
	int64 last_offset;
	int64 first_offset;
	int32 events;
	int32 bytes;
	int32 format;
	int64 checksum;
	const bytea *body; /* detoasted */
} SegmentRow;

typedef struct Segment Segment;

/* The events are in offset order, and there is at least one. */
extern SegmentRow segment_encode(const text *tenant, const Event *events, int count);

/* In the current memory context. This and segment_event raise XX001 for a damaged segment. */
extern Segment *segment_decode(const SegmentRow *row);

extern int segment_count(const Segment *segment);

/* The index of the first event at or after an offset; the count if there is none. */
extern int segment_find(const Segment *segment, int64 offset);

/* Sets all but the tenant and the writer. The event points into the segment. */
extern void segment_event(Segment *segment, int index, Event *event);

#endif
