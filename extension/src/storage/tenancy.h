/*
 * tenancy.h
 *		The tenancy mode and the tenant grants, as last committed.
 *
 * A change to either advances catalog_generation().
 */
#ifndef EVENTLOOM_TENANCY_H
#define EVENTLOOM_TENANCY_H

extern bool tenancy_is_multi_tenant(void);

/* Grants count for the role that has them and for those that inherit from it. */
extern bool tenancy_is_granted(const text *tenant, Oid role);

/* The role's tenant if it has exactly one, else NULL. Reads every grant. */
extern text *tenancy_only_grant(Oid role);

#endif
