/*
 * signatures.h
 *		The functions that have three forms, because they have gained arguments: see log/read.sql.
 */
#ifndef EVENTLOOM_SIGNATURES_H
#define EVENTLOOM_SIGNATURES_H

#include "fmgr.h"

/* NAME, also for _NAME_0_1. */
extern char *signatures_public_name(Oid function);

/*
 * A call that was written for 0.1.0 may arrive through any form, so each needs the right to the
 * one with the old signature, which is what users' grants name. It passes any other function.
 */
extern void signatures_check_first(FunctionCallInfo fcinfo);

#endif
