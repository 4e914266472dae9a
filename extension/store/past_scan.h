/*
 * past_scan.h
 *		The searches of event_reader.h, in the archive.
 */
#ifndef EVENTLOOM_PAST_SCAN_H
#define EVENTLOOM_PAST_SCAN_H

#include "store/past.h"

typedef struct PastScan
{
	Past *past;
	const text *stream; /* NULL for the log */
	int64 from;			/* the numbers that are left, inclusive */
	int64 to;
	bool backward;
	KeyWalk *walk;
} PastScan;

/* The rest of the scan is set. `walk` is the room for a stream's keys. */
extern void past_scan_begin(PastScan *scan, const text *tenant);
extern const Event *past_scan_next(PastScan *scan);

extern const Event *past_first_of_append(Past *past, const text *tenant, const text *append_id);

/* As event_reader_tagged. */
extern int past_tagged(Past *past, const text *tenant, const text *tag, int64 from_offset,
					   bool backward, int64 *offsets, int capacity);

#endif
