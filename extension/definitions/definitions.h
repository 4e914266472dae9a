/*
 * definitions.h
 *		What the database says of event types, as last committed: rules and upcasters.
 */
#ifndef EVENTLOOM_DEFINITIONS_H
#define EVENTLOOM_DEFINITIONS_H

#include "nodes/pg_list.h"

typedef struct Definition
{
	text *name;
	bool is_defined;
	Datum rule; /* jsonpath, or 0 */

	/* Its upcaster, if it has one. */
	struct Definition *next;
	text *function; /* qualified and quoted; NULL for a mere renaming */
	Oid owner;
	char *search_path;
	struct Callee *callee; /* kept by upcast.c */

	List *other_names; /* the Definitions that lead to it, and those that it leads to */
} Definition;

/* What these return stays valid until the transaction ends. They are cheap enough for each event.
 */

/* NULL if nothing is said of the type. */
extern Definition *definitions_find(const text *type);

/* NULL unless the type has an upcaster. */
extern Definition *definitions_find_upcaster(const text *type);

extern bool definitions_are_required(void);

/* Adds the other names of a filter's types, in a new array if there are any. Returns the count. */
extern int definitions_add_names(text ***types, int count);

/* The Definitions whose upcasters have a function. */
extern List *definitions_with_functions(void);

#endif
