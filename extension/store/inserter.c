/*
 * inserter.c
 *		Inserts into a table as INSERT would, with whatever a user added to it.
 *
 * This is the general, slower way to write: it maintains every index, checks
 * every constraint and fires every trigger. SPI would do the same, but only
 * for a role that may INSERT, and the user's triggers would run as that role.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "store/inserter.h"
#include "store/row.h"

struct Inserter
{
	EState *estate;
	ResultRelInfo *target;
	TupleTableSlot *row;
	TransitionCaptureState *transitions;
};

Inserter *
inserter_begin(Relation table)
{
	EState *estate = CreateExecutorState();
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	Inserter *inserter = palloc(sizeof(Inserter));

	inserter->estate = estate;
	inserter->target = makeNode(ResultRelInfo);
	InitResultRelInfo(inserter->target, table, 0, NULL, 0);
	ExecOpenIndices(inserter->target, false);
	inserter->row = table_slot_create(table, &estate->es_tupleTable);
	estate->es_snapshot = GetActiveSnapshot();
	estate->es_output_cid = GetCurrentCommandId(true);

	AfterTriggerBeginQuery();
	inserter->transitions = MakeTransitionCaptureState(inserter->target->ri_TrigDesc,
													   RelationGetRelid(table), CMD_INSERT);
	ExecBSInsertTriggers(estate, inserter->target);
	MemoryContextSwitchTo(caller);
	return inserter;
}

TupleTableSlot *
inserter_insert(Inserter *inserter, const Datum *values, const bool *nulls)
{
	EState *estate = inserter->estate;
	ResultRelInfo *target = inserter->target;
	TupleTableSlot *row = inserter->row;
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	List *recheck;

	ResetPerTupleExprContext(estate);
	row_to_slot(catalog_layout(target->ri_RelationDesc), row, values, nulls);
	if (target->ri_TrigDesc != NULL && target->ri_TrigDesc->trig_insert_before_row &&
		!ExecBRInsertTriggers(estate, target, row))
	{
		MemoryContextSwitchTo(caller);
		return NULL;
	}

	if (RelationGetDescr(target->ri_RelationDesc)->constr != NULL)
		ExecConstraints(target, row, estate);
	table_tuple_insert(target->ri_RelationDesc, row, estate->es_output_cid, 0, NULL);
	recheck = compat_insert_index_tuples(target, row, estate);
	ExecARInsertTriggers(estate, target, row, recheck, inserter->transitions);
	list_free(recheck);

	MemoryContextSwitchTo(caller);
	return row;
}

void
inserter_end(Inserter *inserter)
{
	EState *estate = inserter->estate;

	ExecASInsertTriggers(estate, inserter->target, inserter->transitions);
	AfterTriggerEndQuery(estate);
	ExecCloseIndices(inserter->target);
	ExecCloseResultRelations(estate);
	ExecResetTupleTable(estate->es_tupleTable, false);
	FreeExecutorState(estate);
}

void
inserter_insert_one(StoreTable table, const Datum *values, const bool *nulls)
{
	Relation relation = catalog_open_table(table, RowExclusiveLock);

	if (catalog_is_customized(table, relation) ||
		RelationGetDescr(relation)->natts != catalog_layout(relation)->count)
	{
		Inserter *inserter = inserter_begin(relation);

		if (inserter_insert(inserter, values, nulls) == NULL)
			ereport(ERROR, (errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
							errmsg("a trigger on eventloom.%s suppressed a row",
								   RelationGetRelationName(relation)),
							errhint("A BEFORE trigger must return NEW, or raise an error.")));
		inserter_end(inserter);
	}
	else
		CatalogTupleInsert(relation, heap_form_tuple(RelationGetDescr(relation), (Datum *) values,
													 (bool *) nulls));
	table_close(relation, NoLock);
}
