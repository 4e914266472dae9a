/*
 * pointer.h
 *		JSON Pointers (RFC 6901) into an event's data and metadata.
 */
#ifndef EVENTLOOM_POINTER_H
#define EVENTLOOM_POINTER_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "base/input.h"

#define MAX_POINTERS 100

typedef struct JsonPointer
{
	char *string;
	bool into_metadata;
	List *tokens;	/* C strings: those after "data" or "metadata" */
	bool was_found; /* some document has had a value there, if only null */
} JsonPointer;

/* Raises 22023 with the cause. */
extern JsonPointer *pointer_parse(const char *string, const Place *place);

/*
 * Sets the values at those of the pointers that are for this part of an event to null. In an
 * array, "*" stands for every element. Returns the document itself if that changes nothing.
 */
extern Jsonb *pointer_blank(Jsonb *document, List *pointers, bool is_metadata);

#endif
