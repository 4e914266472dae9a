/*
 * actor.h
 *		Keeps the extension's rights from the triggers that users put on our tables.
 */
#ifndef EVENTLOOM_ACTOR_H
#define EVENTLOOM_ACTOR_H

typedef struct Rights
{
	Oid role;
	int context;
} Rights;

/*
 * In between, the current role is the actor: the one outside any SECURITY DEFINER
 * function. After an error, the abort of the transaction or subtransaction ends that.
 */
extern Rights actor_begin(void);
extern void actor_end(Rights previous);

#endif
