/*
 * row.h
 *		Converts between a row as it is stored and its columns in the order of columns.h.
 */
#ifndef EVENTLOOM_ROW_H
#define EVENTLOOM_ROW_H

#include "executor/tuptable.h"

#include "store/catalog.h"

/* The values point into the slot. */
static inline void
row_from_slot(const TableLayout *layout, TupleTableSlot *slot, Datum *values, bool *nulls)
{
	slot_getsomeattrs(slot, layout->attributes[layout->count - 1]);
	for (int i = 0; i < layout->count; i++)
	{
		values[i] = slot->tts_values[layout->attributes[i] - 1];
		nulls[i] = slot->tts_isnull[layout->attributes[i] - 1];
	}
}

/* Makes the slot a virtual row of these values, with NULL in any dropped columns. */
static inline void
row_to_slot(const TableLayout *layout, TupleTableSlot *slot, const Datum *values, const bool *nulls)
{
	ExecClearTuple(slot);
	memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts * sizeof(bool));
	for (int i = 0; i < layout->count; i++)
	{
		slot->tts_values[layout->attributes[i] - 1] = values[i];
		slot->tts_isnull[layout->attributes[i] - 1] = nulls[i];
	}
	ExecStoreVirtualTuple(slot);
}

#endif
