/*
 * audit.h
 *		The record of administrative acts.
 */
#ifndef EVENTLOOM_AUDIT_H
#define EVENTLOOM_AUDIT_H

/* The tenant may be NULL; the detail is a jsonb object. */
extern void audit_record(const char *action, const text *tenant, Datum detail);

#endif
