/*
 * grants.h
 *		The tenancy mode and the tenant grants, as last committed.
 *
 * A change to either advances catalog_generation().
 */
#ifndef EVENTLOOM_GRANTS_H
#define EVENTLOOM_GRANTS_H

/* True once multi-tenancy has been enabled. */
extern bool grants_are_needed(void);

/* Grants count for the role that has them and for those that inherit from it. */
extern bool grants_allow(const text *tenant, Oid role);

/* The role's tenant if it has exactly one, else NULL. Reads every grant. */
extern text *grants_only_tenant(Oid role);

#endif
