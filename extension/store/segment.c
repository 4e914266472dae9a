/*
 * segment.c
 *		A stretch of one tenant's events as a row of eventloom.archive_segments.
 *
 * In format 1, the body is a Header and then `bytes` of columns, compressed as the header says.
 * Like values next to each other compress best, so each column has all events in turn:
 *
 *	offsets, versions, times	8 bytes each; offsets and times as differences from the last
 *	append positions			4 bytes
 *	event ids					16 bytes
 *	streams, types, append ids, tags, metadata, data
 *								as the server has them in memory, each padded to 4 bytes,
 *								and NULL as 4 zeros
 *
 * So a read parses nothing. The checksum is a CRC-32C of the row's numbers and its body.
 * The values are checked as well, for a checksum proves nothing about who computed it.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/pg_crc32c.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"
#include "utils/memutils.h"

#include "base/compression.h"
#include "base/name.h"
#include "store/segment.h"
#include "store/value_checks.h"

#define SEGMENT_FORMAT 1
#define FIXED_BYTES (3 * sizeof(int64) + sizeof(int32) + UUID_LEN)

#ifdef WORDS_BIGENDIAN
#define IS_BIG_ENDIAN 1
#else
#define IS_BIG_ENDIAN 0
#endif

typedef struct Header
{
	uint8 compression;
	uint8 is_big_endian;
	uint8 encoding; /* a dump may be restored in another */
	uint8 unused;
} Header;

typedef enum Variable
{
	STREAM,
	TYPE,
	APPEND_ID,
	TAGS,
	METADATA,
	DATA,
	VARIABLES
} Variable;

struct Segment
{
	SegmentRow row; /* without its body */
	int encoding;
	int64 *offsets;
	const int64 *versions;
	int64 *times;
	const int32 *positions;
	const pg_uuid_t *ids;
	char **values[VARIABLES];
	bool *is_checked;
};

static int64
checksum_of(const SegmentRow *row)
{
	int64 numbers[] = {row->last_offset, row->first_offset, row->events, row->bytes, row->format};
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, numbers, sizeof(numbers));
	COMP_CRC32C(crc, VARDATA_ANY(row->body), VARSIZE_ANY_EXHDR(row->body));
	FIN_CRC32C(crc);
	return crc;
}

static const void *
variable_of(const Event *event, Variable which)
{
	const void *values[] = {event->stream,
							event->type,
							event->append_id,
							DatumGetPointer(event->tags),
							DatumGetPointer(event->metadata),
							DatumGetPointer(event->data)};

	return values[which];
}

static void
put_variable(StringInfo columns, const void *value)
{
	static const char zeros[sizeof(uint32)] = {0};
	struct varlena *plain = value != NULL ? PG_DETOAST_DATUM(PointerGetDatum(value)) : NULL;

	if (plain == NULL)
	{
		appendBinaryStringInfo(columns, zeros, sizeof(zeros));
		return;
	}
	appendBinaryStringInfo(columns, (const char *) plain, (int) VARSIZE(plain));
	appendBinaryStringInfo(columns, zeros, (int) (INTALIGN(VARSIZE(plain)) - VARSIZE(plain)));
	if (plain != value)
		pfree(plain);
}

static void
put_number(StringInfo columns, uint64 number)
{
	appendBinaryStringInfo(columns, (const char *) &number, sizeof(number));
}

static void
put_columns(StringInfo columns, const Event *events, int count)
{
	for (int i = 0; i < count; i++)
		put_number(columns, events[i].tenant_offset - (i > 0 ? events[i - 1].tenant_offset : 0));
	for (int i = 0; i < count; i++)
		put_number(columns, events[i].stream_version);
	for (int i = 0; i < count; i++)
		put_number(columns, (uint64) events[i].recorded_at -
								(uint64) (i > 0 ? events[i - 1].recorded_at : 0));
	for (int i = 0; i < count; i++)
		appendBinaryStringInfo(columns, (const char *) &events[i].append_position, sizeof(int32));
	for (int i = 0; i < count; i++)
		appendBinaryStringInfo(columns, (const char *) &events[i].event_id, UUID_LEN);
	for (Variable which = 0; which < VARIABLES; which++)
		for (int i = 0; i < count; i++)
		{
			CHECK_FOR_INTERRUPTS();
			put_variable(columns, variable_of(&events[i], which));
		}
}

SegmentRow
segment_encode(const text *tenant, const Event *events, int count)
{
	Header header = {.is_big_endian = IS_BIG_ENDIAN, .encoding = (uint8) GetDatabaseEncoding()};
	SegmentRow row = {tenant, events[count - 1].tenant_offset, events->tenant_offset, count};
	StringInfoData columns;
	bytea *body;
	Compression method;
	Size size;

	initStringInfo(&columns);
	put_columns(&columns, events, count);
	body = palloc(VARHDRSZ + sizeof(header) + COMPRESSION_ROOM(columns.len));
	size = compression_pack(VARDATA(body) + sizeof(header), columns.data, columns.len, &method);
	header.compression = method;
	memcpy(VARDATA(body), &header, sizeof(header));
	SET_VARSIZE(body, VARHDRSZ + sizeof(header) + size);
	pfree(columns.data);

	row.bytes = columns.len;
	row.format = SEGMENT_FORMAT;
	row.body = body;
	row.checksum = checksum_of(&row);
	return row;
}

static char *
describe(const SegmentRow *row)
{
	return psprintf("the archive's segment of offsets " INT64_FORMAT " to " INT64_FORMAT
					" of tenant \"%.*s\"",
					row->first_offset, row->last_offset, NAME_FORMAT(row->tenant));
}

static void
require(bool holds, const SegmentRow *row, const char *fault)
{
	if (unlikely(!holds))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("%s is damaged", describe(row)),
						errdetail("%s", fault),
						errhint("Restore that row of eventloom.archive_segments from a backup.")));
}

static char *
unpack(const SegmentRow *row, Header *header)
{
	const char *packed = VARDATA_ANY(row->body) + sizeof(*header);
	Size size = VARSIZE_ANY_EXHDR(row->body);
	char *columns;

	if (row->format > SEGMENT_FORMAT)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("%s has format %d, which this release does not know", describe(row),
							   row->format)));
	require(size >= sizeof(*header), row, "It has no header.");
	memcpy(header, VARDATA_ANY(row->body), sizeof(*header));
	size -= sizeof(*header);
	require(header->is_big_endian == IS_BIG_ENDIAN, row,
			"If it was made on a machine with the other byte order, undo the archiving there.");
	require(row->checksum == checksum_of(row), row, "Its checksum does not match.");
	require(row->format == SEGMENT_FORMAT && PG_VALID_BE_ENCODING(header->encoding) &&
				row->events > 0 && row->bytes > 0 && AllocSizeIsValid(row->bytes) &&
				(Size) row->events <= row->bytes / (FIXED_BYTES + VARIABLES * VARHDRSZ),
			row, "Its header is malformed.");

	columns = palloc(row->bytes);
	require(compression_unpack(columns, row->bytes, packed, (int) size, header->compression), row,
			"Its contents do not have the size that it states.");
	return columns;
}

static void
sum_differences(Segment *segment)
{
	const SegmentRow *row = &segment->row;
	bool rises = row->first_offset > 0 && segment->offsets[0] == row->first_offset;

	for (int i = 1; i < row->events; i++)
	{
		segment->offsets[i] =
			(int64) ((uint64) segment->offsets[i] + (uint64) segment->offsets[i - 1]);
		segment->times[i] = (int64) ((uint64) segment->times[i] + (uint64) segment->times[i - 1]);
		rises &= segment->offsets[i] > segment->offsets[i - 1];
	}
	require(rises && segment->offsets[row->events - 1] == row->last_offset, row,
			"Its offsets are not those that it states.");
}

static void
find_values(Segment *segment, char *next, const char *end)
{
	const SegmentRow *row = &segment->row;

	for (Variable which = 0; which < VARIABLES; which++)
	{
		char **values = segment->values[which] = palloc(row->events * sizeof(char *));

		for (int i = 0; i < row->events; i++)
		{
			bool is_null;

			require(end - next >= VARHDRSZ, row, "It ends early.");
			is_null = *(uint32 *) next == 0 && (which == APPEND_ID || which == DATA);
			require(is_null || (VARATT_IS_4B_U(next) && VARSIZE(next) >= VARHDRSZ &&
								INTALIGN(VARSIZE(next)) <= (Size) (end - next)),
					row, "A value has a malformed size.");
			values[i] = is_null ? NULL : next;
			next += is_null ? VARHDRSZ : INTALIGN(VARSIZE(next));
		}
	}
	require(next == end, row, "It has bytes after its last value.");
}

Segment *
segment_decode(const SegmentRow *row)
{
	Segment *segment = palloc(sizeof(Segment));
	Header header;
	char *columns = unpack(row, &header);
	Size count = row->events;

	segment->row = *row;
	segment->row.tenant = name_copy(row->tenant);
	segment->row.body = NULL;
	segment->encoding = header.encoding;
	segment->offsets = (int64 *) columns;
	segment->versions = segment->offsets + count;
	segment->times = segment->offsets + 2 * count;
	segment->positions = (const int32 *) (segment->times + count);
	segment->ids = (const pg_uuid_t *) (segment->positions + count);
	segment->is_checked = palloc0(count * sizeof(bool));
	sum_differences(segment);
	find_values(segment, columns + count * FIXED_BYTES, columns + row->bytes);
	return segment;
}

int
segment_count(const Segment *segment)
{
	return segment->row.events;
}

int
segment_find(const Segment *segment, int64 offset)
{
	int64 guess = offset - segment->row.first_offset;
	int low = 0;
	int high = segment->row.events;

	if (guess >= 0 && guess < high && segment->offsets[guess] == offset)
		return (int) guess;
	while (low < high)
	{
		int middle = low + (high - low) / 2;

		if (segment->offsets[middle] < offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static char *
convert_string(const Segment *segment, char *string)
{
	return (char *) pg_do_encoding_conversion((unsigned char *) string, (int) strlen(string),
											  segment->encoding, GetDatabaseEncoding());
}

static text *
convert_name(const Segment *segment, const text *name)
{
	return cstring_to_text(convert_string(segment, text_to_cstring(name)));
}

static void *
convert(const Segment *segment, Variable which, void *value)
{
	ArrayBuildState *tags;
	text **labels = NULL;

	if (which == METADATA || which == DATA)
		return DatumGetPointer(DirectFunctionCall1(
			jsonb_in, CStringGetDatum(convert_string(
						  segment, JsonbToCString(NULL, &((Jsonb *) value)->root, 0)))));
	if (which != TAGS)
		return convert_name(segment, value);
	tags = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	for (int i = 0, count = event_labels(PointerGetDatum(value), &labels); i < count; i++)
		accumArrayResult(tags, PointerGetDatum(convert_name(segment, labels[i])), false, TEXTOID,
						 CurrentMemoryContext);
	return DatumGetPointer(makeArrayResult(tags, CurrentMemoryContext));
}

static void
prepare_event(Segment *segment, int index)
{
	char *data = segment->values[DATA][index];
	char *converted[VARIABLES];
	MemoryContext caller;

	require(segment->versions[index] > 0 && segment->versions[index] <= segment->offsets[index] &&
				value_is_labels(segment->values[TAGS][index]) &&
				value_is_jsonb(segment->values[METADATA][index]) &&
				(data == NULL || value_is_jsonb(data)),
			&segment->row, "An event is malformed.");
	if (likely(segment->encoding == GetDatabaseEncoding()))
		return;

	caller = MemoryContextSwitchTo(GetMemoryChunkContext(segment));
	for (Variable which = 0; which < VARIABLES; which++)
		converted[which] = segment->values[which][index] != NULL
							   ? convert(segment, which, segment->values[which][index])
							   : NULL;
	for (Variable which = 0; which < VARIABLES; which++)
		segment->values[which][index] = converted[which];
	MemoryContextSwitchTo(caller);
}

void
segment_event(Segment *segment, int index, Event *event)
{
	if (!segment->is_checked[index])
		prepare_event(segment, index);
	segment->is_checked[index] = true;

	event->stream = (text *) segment->values[STREAM][index];
	event->stream_version = segment->versions[index];
	event->tenant_offset = segment->offsets[index];
	event->event_id = segment->ids[index];
	event->type = (text *) segment->values[TYPE][index];
	event->data = PointerGetDatum(segment->values[DATA][index]);
	event->metadata = PointerGetDatum(segment->values[METADATA][index]);
	event->tags = PointerGetDatum(segment->values[TAGS][index]);
	event->append_id = (text *) segment->values[APPEND_ID][index];
	event->recorded_at = segment->times[index];
	event->append_position = segment->positions[index];
}
