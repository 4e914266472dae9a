/*
 * publish.h
 *		With whose rights, and when, the event of a captured change is appended.
 */
#ifndef EVENTLOOM_PUBLISH_H
#define EVENTLOOM_PUBLISH_H

#include "capture/capture.h"
#include "log/queued.h"

/* What a change does in the stream of its event. */
typedef enum RowChange
{
	ROW_ARRIVES,
	ROW_CHANGES, /* or is deleted */
	ROW_MOVES_ON /* to another stream */
} RowChange;

/* The tenant of a row in a table that has no tenant column. */
extern text *publish_scope(const Capture *capture);

/* Finds who may append the change's event, or raises an error. False if it needs no event. */
extern bool publish_admit(const Capture *capture, const text *tenant, bool row_existed,
						  Author *author);

/* `queued` has its command and its author. */
extern void publish(const Capture *capture, Queued *queued, RowChange change);

#endif
