/*
 * event_id.c
 *		Event ids: UUID version 7 (RFC 9562).
 *
 * 48 bits of Unix milliseconds, 12 bits of their fraction, 62 random bits. Ids
 * identify events; only offsets and versions order them.
 */
#include "postgres.h"

#include "log/event_id.h"

#define UNIX_TO_POSTGRES_MICROSECONDS ((POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY)
#define RANDOM_BYTES 8

/* Drawn in bulk: one call to the random source costs as much as a heap insert. */
static uint8 pool[128 * RANDOM_BYTES];
static size_t pool_left;

void
event_id_generate(pg_uuid_t *id, TimestampTz time)
{
	int64 microseconds = Max(time, -UNIX_TO_POSTGRES_MICROSECONDS) + UNIX_TO_POSTGRES_MICROSECONDS;
	uint64 stamp = (uint64) (microseconds / 1000) << 16 | 0x7000 |
				   (uint64) (microseconds % 1000 * 4096 / 1000);

	if (pool_left == 0)
	{
		if (!pg_strong_random(pool, sizeof(pool)))
			ereport(ERROR, (errcode(ERRCODE_SYSTEM_ERROR),
							errmsg("could not generate random bytes for an event id")));
		pool_left = sizeof(pool);
	}
	pool_left -= RANDOM_BYTES;

	for (int i = 0; i < 8; i++)
		id->data[i] = (unsigned char) (stamp >> (56 - 8 * i));
	memcpy(id->data + 8, pool + pool_left, RANDOM_BYTES);
	id->data[8] = (id->data[8] & 0x3f) | 0x80;
}
