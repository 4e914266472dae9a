/*
 * restore.c
 *		SQL: eventloom_router.restore_tenant, whose steps are in backups.sql.
 *
 * The export goes to the tenant's database in pieces, over one connection that
 * has an administrator's rights there. The source may be a view, whose code
 * could use that connection by its name. So the source is spooled first, and
 * the connection is closed whatever happens.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "executor/spi.h"
#include "executor/tstoreReceiver.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/name.h"
#include "router/remote.h"
#include "tenancy/scope.h"
#include "transfer/export_source.h"

#define PIECE_BYTES ((Size) 500000)

PG_FUNCTION_INFO_V1(eventloom_routed_restore);

typedef struct Restore
{
	text *tenant;
	Jsonb *header;
	Tuplestorestate *records;
	Datum database;
	Datum detail;
} Restore;

static Tuplestorestate *
spool(const char *query)
{
	Tuplestorestate *records = tuplestore_begin_heap(false, false, work_mem);
	SPIExecuteOptions options = {.dest = CreateDestReceiver(DestTuplestore)};

	SetTuplestoreDestReceiverParams(options.dest, records, CurrentMemoryContext, true, NULL, NULL);
	SPI_execute_extended(query, &options);
	return records;
}

/* Returns false when there was nothing left to send. */
static bool
send_piece(Tuplestorestate *records, TupleTableSlot *row)
{
	static Statement send = {"SELECT eventloom_router._send_records($1)"};
	ArrayBuildState *piece = NULL;
	Size bytes = 0;

	while (bytes < PIECE_BYTES && tuplestore_gettupleslot(records, true, false, row))
	{
		bool null;
		Datum record = slot_getattr(row, 1, &null);

		CHECK_FOR_INTERRUPTS();
		bytes += null ? 0 : toast_raw_datum_size(record);
		piece = accumArrayResult(piece, record, null, JSONBOID, CurrentMemoryContext);
	}
	if (piece != NULL)
		privileged_value(&send,
						 ARGUMENTS({JSONBARRAYOID, makeArrayResult(piece, CurrentMemoryContext)}));
	return piece != NULL;
}

static void
converse(void *state)
{
	static Statement open = {"SELECT eventloom_router._open_restore($1)"};
	static Statement run = {"SELECT eventloom_router._run_restore($1, $2)"};
	Restore *restore = state;
	MemoryContext lasting = CurrentMemoryContext;
	MemoryContext each = AllocSetContextCreate(lasting, "eventloom piece", ALLOCSET_DEFAULT_SIZES);
	TupleDesc columns = CreateTemplateTupleDesc(1);
	TupleTableSlot *row;

	TupleDescInitEntry(columns, 1, "record", JSONBOID, -1, 0);
	row = MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);
	privileged_value(&open, ARGUMENTS({TEXTOID, restore->database}));

	MemoryContextSwitchTo(each);
	while (send_piece(restore->records, row))
	{
		ExecClearTuple(row);
		MemoryContextReset(each);
	}
	MemoryContextSwitchTo(lasting);
	restore->detail = privileged_value(&run, ARGUMENTS(TEXT_ARGUMENT(restore->tenant),
													   pointer_argument(JSONBOID, restore->header)))
						  .value;
}

/* restore_tenant(tenant, source) */
Datum
eventloom_routed_restore(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom_router._begin_restore($1)"};
	static Statement end = {"SELECT eventloom_router._end_restore($1, $2, $3)"};
	Restore restore = {call_name(fcinfo, 0, "tenant", MAX_TENANT_BYTES)};
	Oid source = DatumGetObjectId(call_required(fcinfo, 1, "source"));
	const char *query;

	scope_require_access(ACCESS_ADMINISTER);
	PreventCommandIfReadOnly("restore_tenant()");
	query = export_source_query(source);

	SPI_connect();
	restore.header = export_source_verify(query);
	restore.records = spool(query);
	restore.database = privileged_value(&begin, ARGUMENTS(TEXT_ARGUMENT(restore.tenant))).value;
	remote_converse(converse, &restore);

	tuplestore_end(restore.records);
	privileged_value(&end, ARGUMENTS(TEXT_ARGUMENT(restore.tenant), {TEXTOID, restore.database},
									 {JSONBOID, restore.detail}));
	SPI_finish();
	PG_RETURN_VOID();
}
