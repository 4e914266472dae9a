/*
 * append.h
 *		The one way in which events enter a tenant's log.
 */
#ifndef EVENTLOOM_APPEND_H
#define EVENTLOOM_APPEND_H

#include "rules/command.h"
#include "storage/event_writer.h"
#include "storage/tenants.h"

/*
 * Stores the command and completes its events into envelopes. Returns true if
 * it was a replay, and the events are the original ones. The caller has checked
 * the role and the scope, and provides a memory context that it will reset.
 */
extern bool append_execute(AppendCommand *command);

/* Its steps, for the import of history, which numbers events itself. */
extern TenantState append_lock_tenant(const text *tenant);
extern int64 append_head_offset(EventReader *reader, int events_to_come);
extern void append_store(EventWriter *writer, Event *events, int count);

#endif
