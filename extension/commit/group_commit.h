/*
 * group_commit.h
 *		Release the tenant's lock first, flush and acknowledge afterwards.
 */
#ifndef EVENTLOOM_GROUP_COMMIT_H
#define EVENTLOOM_GROUP_COMMIT_H

extern void group_commit_init(void);

/* Says that this transaction appends. Call it before taking a tenant's lock. */
extern void group_commit_join(void);

/*
 * Encloses writes that are eventloom's own. Any write outside such a pair is
 * the application's, and in mode "auto" makes the commit an ordinary one. No
 * user code may run in between. An error in between is harmless.
 */
extern void group_commit_begin_own_writes(void);
extern void group_commit_end_own_writes(void);

#endif
