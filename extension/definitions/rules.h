/*
 * rules.h
 *		Holds new events to the definitions of their types.
 */
#ifndef EVENTLOOM_RULES_H
#define EVENTLOOM_RULES_H

#include "definitions/definitions.h"
#include "store/event.h"

/* The first event that may not be stored. */
typedef struct Breach
{
	int position; /* from 1; 0 if there is none */
	const text *type;
	Datum rule; /* or 0, if the type is not defined */
} Breach;

/*
 * These are two steps because a retry is not checked, and only the tenant's lock tells
 * whether a command is one. The types of captured changes need no definition.
 */
extern Breach rules_check(const Event *events, int count, bool captured);

/* Raises LM010 if there is a breach. */
extern void rules_enforce(Breach breach);

#endif
