/*
 * wakeup.c
 *		Wakes the sessions that wait for a tenant's events. Nothing waits yet.
 */
#include "postgres.h"

#include "commit/wakeup.h"

void
wakeup_init(void)
{
}

void
wakeup_at_commit(const text *tenant)
{
}
