/*
 * search.h
 *		Goes through the tenants in which a consumer may have work, of those that its role may use.
 */
#ifndef EVENTLOOM_SEARCH_H
#define EVENTLOOM_SEARCH_H

#include "utils/array.h"

#include "commit/agenda.h"
#include "projections/projections.h"

typedef struct Search Search;

/* `among`, unless NULL, is a text[] that narrows the tenants further. */
extern Search *search_begin(const Projection *projection, ArrayType *among);

/* False when there are no more. The caller ends each visit on the agenda, or leaves it. */
extern bool search_next(Search *search, Visit *visit);

/* Waits until there may be new work, or until that time, and starts over. */
extern void search_again(Search *search, TimestampTz deadline);

#endif
