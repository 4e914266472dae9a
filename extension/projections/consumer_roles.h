/*
 * consumer_roles.h
 *		Who may consume a projection that has a run_as, directly or through a router.
 */
#ifndef EVENTLOOM_CONSUMER_ROLES_H
#define EVENTLOOM_CONSUMER_ROLES_H

#include "projections/projections.h"

/* Not under "eventloom.", where a library that does not know it would refuse to set it. */
#define CALLER_ROLES_SETTING "eventloom_router.caller_roles"

/* In a router: the value of that setting for the current role. */
extern text *consumer_roles_of_caller(void);

extern void consumer_roles_require(const Projection *projection);

#endif
