/*
 * protect.h
 *		The policies of protected tables, as protect.sql names them.
 */
#ifndef EVENTLOOM_PROTECT_H
#define EVENTLOOM_PROTECT_H

#include "rewrite/rowsecurity.h"

#define TENANT_POLICY "eventloom_tenant"

/* What takes its place when the extension is dropped. */
#define CLOSING_POLICY "eventloom_dropped"

/* The table's TENANT_POLICY, or NULL. It is part of the relation's cache entry. */
extern const RowSecurityPolicy *protect_tenant_policy(Relation table);

#endif
