/*
 * subtransaction.c
 *		Runs work that may fail without failing the transaction.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "base/subtransaction.h"

static ErrorData *
run(bool (*work)(void *state), void *state)
{
	MemoryContext memory = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(memory);
	PG_TRY();
	{
		if (work(state))
			ReleaseCurrentSubTransaction();
		else
			RollbackAndReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(memory);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(memory);
	CurrentResourceOwner = owner;
	return error;
}

typedef struct Work
{
	void (*function)(void *state);
	void *state;
} Work;

static bool
run_and_keep(void *argument)
{
	Work *work = argument;

	work->function(work->state);
	return true;
}

ErrorData *
subtransaction_try(void (*work)(void *state), void *state)
{
	return run(run_and_keep, &(Work){work, state});
}

void
subtransaction_keep_if(bool (*work)(void *state), void *state)
{
	ErrorData *error = run(work, state);

	if (error != NULL)
		ReThrowError(error);
}
