/*
 * capture.h
 *		Turns the change of a row into events.
 */
#ifndef EVENTLOOM_CAPTURE_H
#define EVENTLOOM_CAPTURE_H

#include "access/htup.h"
#include "utils/relcache.h"

#include "capture/writers.h"

typedef struct Capture
{
	Relation table;
	Oid trigger;
	const char *stream_prefix;
	const char *tenant_column; /* empty: the tenant in scope */
	Datum key_columns;		   /* text[] */
	Datum excluded_columns;	   /* text[] */
	const Writer *writer;	   /* of the change; NULL if it is not known */
} Capture;

/* An insert has no old row, and a delete no new one. */
extern void capture_change(const Capture *capture, HeapTuple old_row, HeapTuple new_row);

#endif
