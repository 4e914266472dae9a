/*
 * state.c
 *		A group's state in one tenant, as a claim reads and replaces it.
 */
#include "postgres.h"

#include "utils/array.h"
#include "utils/timestamp.h"

#include "groups/state.h"

/* Claims whose events have all been given back are kept for their last acknowledgement. */
#define MOST_EMPTY_CLAIMS 64

/* When to come back for a row that its worker had locked. */
#define LOCKED_MILLISECONDS 50

typedef struct Claim
{
	int64 token;
	TimestampTz lease_until;
	Mark *events;
	int count; /* of those that are open */
	bool taken_over;
} Claim;

typedef struct Opening
{
	GroupState *state;
	bool found;
	TimestampTz held_due;
	Claim *claim;
} Opening;

Stream *
state_stream(GroupState *state, const text *name)
{
	Stream *stream = name_map_get(state->streams, name);

	if (stream == NULL)
	{
		stream = palloc0(sizeof(Stream) + VARSIZE_ANY(name));
		stream->lane.stream = memcpy(stream + 1, name, VARSIZE_ANY(name));
		name_map_put(state->streams, stream->lane.stream, stream);
	}
	return stream;
}

void
state_set_lane(GroupState *state, const Mark *mark)
{
	Stream *stream = state_stream(state, mark->stream);

	if (stream->lane.stream_version == 0)
		state->lanes = lappend(state->lanes, stream);
	stream->lane =
		(Mark){stream->lane.stream, mark->stream_version, mark->tenant_offset, mark->attempts};
	stream->has_lane = true;
}

static void
refuse_damage(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED), errmsg("the state of a consumer group is damaged"),
			 errhint("eventloom.replay_projection() has the group start again.")));
}

/* The elements of a bigint[] or an integer[], which must be `count` and not NULL. */
static const void *
numbers(Datum value, int count)
{
	ArrayType *array = DatumGetArrayTypeP(value);

	if (ARR_HASNULL(array) || ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)) != count)
		refuse_damage();
	return ARR_DATA_PTR(array);
}

/* From four arrays that run side by side. Returns how many. */
static int
read_marks(const Datum *arrays, Mark **marks, bool only_open)
{
	Datum *streams;
	int count;
	int kept = 0;
	const int64 *versions;
	const int64 *offsets;
	const int32 *attempts;

	deconstruct_array(DatumGetArrayTypePCopy(arrays[0]), TEXTOID, -1, false, TYPALIGN_INT, &streams,
					  NULL, &count);
	versions = numbers(arrays[1], count);
	offsets = numbers(arrays[2], count);
	attempts = numbers(arrays[3], count);
	*marks = palloc(sizeof(Mark) * count);
	for (int i = 0; i < count; i++)
	{
		if (versions[i] <= 0 || offsets[i] <= 0 || attempts[i] < 0 || attempts[i] == PG_INT32_MAX)
			refuse_damage();
		if (!only_open || attempts[i] > 0)
			(*marks)[kept++] =
				(Mark){DatumGetTextPP(streams[i]), versions[i], offsets[i], attempts[i]};
	}
	return kept;
}

/* A row of _open_group: kind, token, passed, moment, and the four arrays. */
static void
keep_row(void *argument, Datum *values, bool *nulls)
{
	Opening *opening = argument;
	GroupState *state = opening->state;
	char kind = DatumGetChar(values[0]);

	opening->found = true;
	state->is_paused = kind == 'p';
	if (kind == 'c')
	{
		Claim *claim = palloc(sizeof(Claim));

		*claim = (Claim){DatumGetInt64(values[1]), DatumGetTimestampTz(values[3])};
		claim->count = read_marks(&values[4], &claim->events, true);
		state->claims = lappend(state->claims, claim);
	}
	else if (kind == 's')
	{
		Mark *lanes = NULL;
		int count = nulls[1] ? 0 : read_marks(&values[4], &lanes, false);

		state->token = nulls[1] ? 0 : DatumGetInt64(values[1]);
		state->passed = DatumGetInt64(values[2]);
		state->has_held = !nulls[3];
		opening->held_due = nulls[3] ? DT_NOEND : DatumGetTimestampTz(values[3]);
		for (int i = 0; i < count; i++)
			state_set_lane(state, &lanes[i]);
	}
}

/* A row of _take_over or _release_held. Its event is before any lane that the stream has. */
static void
keep_lane(void *argument, Datum *values, bool *nulls)
{
	Opening *opening = argument;

	opening->state->changed = true;
	if (nulls[0])
		opening->claim->taken_over = opening->state->has_held = true;
	else
		state_set_lane(opening->state, &(Mark){DatumGetTextPP(values[0]), DatumGetInt64(values[1]),
											   DatumGetInt64(values[2]), DatumGetInt32(values[3])});
}

static void
take_over_claims(Opening *opening, TimestampTz now)
{
	static Statement take = {"SELECT * FROM eventloom._take_over($1, $2, $3, $4, $5)"};
	GroupState *state = opening->state;
	int empty = 0;
	ListCell *cell;

	foreach(cell, state->claims)
		empty += ((Claim *) lfirst(cell))->count == 0;
	foreach(cell, state->claims)
	{
		Claim *claim = opening->claim = lfirst(cell);
		bool is_surplus = claim->count == 0 && empty-- > MOST_EMPTY_CLAIMS;

		if (claim->lease_until <= now || is_surplus)
			privileged_rows(&take,
							ARGUMENTS(PROGRESS_ARGUMENTS(state->tenant, state->projection),
									  INT8_ARGUMENT(claim->token),
									  TIME_ARGUMENT(is_surplus ? DT_NOEND : now)),
							keep_lane, opening);
		if (claim->taken_over)
		{
			state->claims = foreach_delete_current(state->claims, cell);
			continue;
		}
		for (int i = 0; i < claim->count; i++)
			state_stream(state, claim->events[i].stream)->in_flight = true;
		if (claim->count > 0)
			state->next_time =
				Min(state->next_time, claim->lease_until > now
										  ? claim->lease_until
										  : TimestampTzPlusMilliseconds(now, LOCKED_MILLISECONDS));
	}
}

bool
state_open(GroupState *state, const text *tenant, const Projection *projection, int most)
{
	static Statement open = {"SELECT * FROM eventloom._open_group($1, $2, $3)"};
	static Statement release = {"SELECT * FROM eventloom._release_held($1, $2, $3, $4)"};
	Opening opening = {state};
	TimestampTz now;

	*state =
		(GroupState){tenant, projection, .streams = name_map_create(256), .next_time = DT_NOEND};
	privileged_rows(&open, ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection)), keep_row, &opening);
	if (!opening.found || state->is_paused)
		return opening.found;

	now = GetCurrentTimestamp();
	take_over_claims(&opening, now);
	if (opening.held_due <= now)
	{
		privileged_rows(&release,
						ARGUMENTS(PROGRESS_ARGUMENTS(tenant, projection), INT4_ARGUMENT(most)),
						keep_lane, &opening);
		state->next_time =
			Min(state->next_time, TimestampTzPlusMilliseconds(now, LOCKED_MILLISECONDS));
	}
	return true;
}

static Argument
array_argument(Oid type, Datum *elements, int count)
{
	if (type == TEXTARRAYOID)
		return pointer_argument(type,
								construct_array(elements, count, TEXTOID, -1, false, TYPALIGN_INT));
	if (type == INT4ARRAYOID)
		return pointer_argument(
			type, construct_array(elements, count, INT4OID, sizeof(int32), true, TYPALIGN_INT));
	return pointer_argument(type, construct_array(elements, count, INT8OID, sizeof(int64),
												  FLOAT8PASSBYVAL, TYPALIGN_DOUBLE));
}

/* The inverse of read_marks. */
static void
write_marks(const Mark *marks, int count, Argument *arrays)
{
	static const Oid types[] = {TEXTARRAYOID, INT8ARRAYOID, INT8ARRAYOID, INT4ARRAYOID};
	Datum *columns[lengthof(types)];

	for (size_t column = 0; column < lengthof(types); column++)
		columns[column] = palloc(sizeof(Datum) * count);
	for (int i = 0; i < count; i++)
	{
		columns[0][i] = PointerGetDatum(marks[i].stream);
		columns[1][i] = Int64GetDatum(marks[i].stream_version);
		columns[2][i] = Int64GetDatum(marks[i].tenant_offset);
		columns[3][i] = Int32GetDatum(marks[i].attempts);
	}
	for (size_t column = 0; column < lengthof(types); column++)
		arrays[column] = array_argument(types[column], columns[column], count);
}

void
state_save(GroupState *state, int64 token, Argument lease, const Mark *events, int count)
{
	static Statement save = {"SELECT eventloom._save_group($1, $2, $3, $4, $5, $6, $7, $8, $9, $10,"
							 " $11, $12, $13, $14, $15, $16)"};
	Mark *lanes = palloc(sizeof(Mark) * list_length(state->lanes));
	Datum *tokens = palloc(sizeof(Datum) * (list_length(state->claims) + 1));
	int lane_count = 0;
	int token_count = 0;
	Argument open[4];
	Argument claimed[4];
	ListCell *cell;

	foreach(cell, state->lanes)
		if (((Stream *) lfirst(cell))->has_lane)
			lanes[lane_count++] = ((Stream *) lfirst(cell))->lane;
	foreach(cell, state->claims)
		tokens[token_count++] = Int64GetDatum(((Claim *) lfirst(cell))->token);
	if (count > 0)
		tokens[token_count++] = Int64GetDatum(token);
	write_marks(lanes, lane_count, open);
	write_marks(events, count, claimed);
	privileged_value(&save, ARGUMENTS(PROGRESS_ARGUMENTS(state->tenant, state->projection),
									  INT8_ARGUMENT(state->token), INT8_ARGUMENT(token),
									  INT8_ARGUMENT(state->passed),
									  array_argument(INT8ARRAYOID, tokens, token_count), open[0],
									  open[1], open[2], open[3], lease, claimed[0], claimed[1],
									  claimed[2], claimed[3]));
}
