/*
 * protect.h
 *		The policies of protected tables, as protect.sql names them.
 */
#ifndef EVENTLOOM_PROTECT_H
#define EVENTLOOM_PROTECT_H

#define TENANT_POLICY "eventloom_tenant"

/* What takes its place when the extension is dropped. */
#define CLOSING_POLICY "eventloom_dropped"

#endif
