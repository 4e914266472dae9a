/*
 * scope.h
 *		Which tenant the current role is working in, and whether it may.
 */
#ifndef EVENTLOOM_SCOPE_H
#define EVENTLOOM_SCOPE_H

#include "tenancy/tenants.h"

#define DEFAULT_TENANT "default"
#define TENANT_SETTING "eventloom.tenant"

/* The flags of a setting that only this library sets. */
#define INTERNAL_SETTING \
	(GUC_NO_SHOW_ALL | GUC_NO_RESET_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE)

typedef enum Access
{
	ACCESS_READ,
	ACCESS_WRITE,
	ACCESS_ADMINISTER
} Access;

extern void scope_init(void);

/* Whether the current role is a reader, writer or administrator; the second raises 42501. */
extern bool scope_has_access(Access access);
extern void scope_require_access(Access access);

extern bool scope_is_multi_tenant(void);

/*
 * The tenant in scope, or LM003 or LM004. Policies and functions both come
 * here. `requested` is a caller's tenant argument: NULL, or equal to the scope.
 */
extern text *scope_tenant(const text *requested);

/* The same, but NULL instead of an error. */
extern text *scope_tenant_if_any(void);

/* The scope, unchecked; empty if there is none, or if finding it would take a look-up. */
extern const char *scope_claimed(void);

/* The value of TENANT_SETTING. */
extern const char *scope_setting(void);

/* Whether the current role could scope to the tenant; the second raises LM004. */
extern bool scope_allows(const text *tenant);
extern void scope_require_allowed(const text *tenant);

/*
 * The tenants that the current role could scope to: the one returned; else, if
 * *grantee is valid, those granted to it; else all.
 */
extern text *scope_range(Oid *grantee);

/* Whether code is running that scope_confine has confined. */
extern bool scope_is_confined(void);

/* Raises LM004 if the scope differs from what it was at an earlier call in this transaction. */
extern void scope_pin(void);

/* Checks the tenant and scopes the rest of the transaction to it. */
extern void scope_set(const text *tenant);

/*
 * Confines whatever role is current to the tenant, granted or not, until the
 * caller leaves the GUC nesting level that it opened with NewGUCNestLevel().
 */
extern void scope_confine(const text *tenant);

/* Raises LM005 unless the tenant's events may be read: active or suspended. */
extern void scope_require_readable(const text *tenant);

/* For a write without the tenant's lock: raises LM005 unless the tenant lives here. */
extern void scope_require_writable(const text *tenant);

#endif
