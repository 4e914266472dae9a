/*
 * compression.h
 *		Compression with the zstd library that the server links, or else with its own pglz.
 */
#ifndef EVENTLOOM_COMPRESSION_H
#define EVENTLOOM_COMPRESSION_H

#include "common/pg_lzcompress.h"

/* These numbers are stored. */
typedef enum Compression
{
	COMPRESSION_NONE,
	COMPRESSION_ZSTD,
	COMPRESSION_PGLZ
} Compression;

#define COMPRESSION_ROOM(size) PGLZ_MAX_OUTPUT(size)

/* The target has COMPRESSION_ROOM(size) bytes. Returns how many are used, which is at most size. */
extern int compression_pack(char *target, const char *source, int size, Compression *method);

/*
 * False unless the source is sound and gives exactly that many bytes. Raises
 * 0A000 for zstd in a server that was built without it.
 */
extern bool compression_unpack(char *target, int expected, const char *source, int size,
							   int method);

#endif
