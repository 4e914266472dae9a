/*
 * projection.c
 *		What the module and the append path need from projections. There are none yet.
 */
#include "postgres.h"

#include "rules/projection.h"

void
projection_init(void)
{
}

void
projection_run_inline(const Event *events, int count)
{
}
