/*
 * records.h
 *		Stores the events among the records of an export or a move.
 */
#ifndef EVENTLOOM_RECORDS_H
#define EVENTLOOM_RECORDS_H

#include "utils/jsonb.h"

extern bool records_is_kind(Jsonb *record, const char *kind);

/*
 * Validates records of the kind "event", each by itself, and stores them with
 * the numbers that they have. The tenant is one that nobody can append to, and
 * no projection runs. The caller provides a memory context that it will reset.
 */
extern void records_store_events(text *tenant, List *records);

#endif
