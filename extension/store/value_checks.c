/*
 * value_checks.c
 *		Whether bytes are a value that the server can take apart without leaving them.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/jsonb.h"

#include "base/compat.h"
#include "store/value_checks.h"

/* From the stored form of a numeric, which no header of the server's has. */
#define NUMERIC_FORM_MASK 0xC000
#define NUMERIC_FORM_SHORT 0x8000
#define NUMERIC_FORM_SPECIAL 0xC000
#define NUMERIC_BASE 10000

static bool
is_number(const char *value, Size room)
{
	uint16 word;
	Size at;

	if (room < VARHDRSZ + sizeof(word) || !VARATT_IS_4B_U(value) || VARSIZE(value) != room ||
		room % sizeof(word) != 0)
		return false;
	memcpy(&word, VARDATA(value), sizeof(word));
	at = VARHDRSZ + sizeof(word) * ((word & NUMERIC_FORM_MASK) == NUMERIC_FORM_SHORT ? 1 : 2);
	if ((word & NUMERIC_FORM_MASK) == NUMERIC_FORM_SPECIAL || at > room)
		return false;
	for (; at < room; at += sizeof(word))
	{
		memcpy(&word, value + at, sizeof(word));
		if (word >= NUMERIC_BASE)
			return false;
	}
	return true;
}

static bool
is_container(const JsonbContainer *container, Size room, bool is_root)
{
	uint32 kind = room >= sizeof(uint32) ? container->header & ~JB_CMASK : 0;
	bool is_scalar = is_root && kind == (JB_FARRAY | JB_FSCALAR);
	Size keys;
	Size count;
	Size start = 0;
	const char *data;

	if (kind != JB_FOBJECT && kind != JB_FARRAY && !is_scalar)
		return false;
	keys = kind == JB_FOBJECT ? JsonContainerSize(container) : 0;
	count = keys + JsonContainerSize(container);
	if (count >= room / sizeof(JEntry) || (is_scalar && count != 1))
		return false;
	data = (const char *) &container->children[count];
	room -= (count + 1) * sizeof(JEntry);

	for (Size i = 0; i < count; i++)
	{
		JEntry entry = container->children[i];
		Size end = JBE_OFFLENFLD(entry) + (JBE_HAS_OFF(entry) ? 0 : start);
		Size aligned = INTALIGN(start);

		if (end < start || end > room || (i < keys && !JBE_ISSTRING(entry)))
			return false;
		if (JBE_ISNUMERIC(entry))
		{
			if (aligned > end || !is_number(data + aligned, end - aligned))
				return false;
		}
		else if (JBE_ISCONTAINER(entry))
		{
			check_stack_depth();
			if (is_scalar || aligned > end ||
				!is_container((const JsonbContainer *) (data + aligned), end - aligned, false))
				return false;
		}
		else if (!JBE_ISSTRING(entry) && !JBE_ISBOOL(entry) && !JBE_ISNULL(entry))
			return false;
		start = end;
	}
	return true;
}

bool
value_is_jsonb(const void *value)
{
	return is_container(&((const Jsonb *) value)->root, VARSIZE(value) - VARHDRSZ, true);
}

bool
value_is_labels(const void *value)
{
	const ArrayType *array = value;
	Size size = VARSIZE(value);
	Size at = ARR_OVERHEAD_NONULLS(1);
	int count = 0;

	if (size < sizeof(ArrayType) || array->dataoffset != 0 || array->elemtype != TEXTOID)
		return false;
	if (array->ndim == 0)
		return size == sizeof(ArrayType);
	if (array->ndim != 1 || size < at || ARR_LBOUND(array)[0] != 1)
		return false;
	for (; at < size; count++)
	{
		const char *element = (const char *) value + at;

		if (size - at < VARHDRSZ || !VARATT_IS_4B_U(element) || VARSIZE(element) < VARHDRSZ ||
			VARSIZE(element) > size - at)
			return false;
		at += INTALIGN(VARSIZE(element));
	}
	return count == ARR_DIMS(array)[0];
}
