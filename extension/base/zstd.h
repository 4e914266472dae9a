/*
 * zstd.h
 *		Compression with the zstd library that the server links.
 */
#ifndef EVENTLOOM_ZSTD_H
#define EVENTLOOM_ZSTD_H

/* Both raise 0A000 in a server that was built without it. */

/* Returns the size, or 0 if the result does not fit. */
extern Size zstd_compress(void *target, Size room, const void *source, Size size, int level);

/* False unless the source is sound and gives exactly that many bytes. */
extern bool zstd_decompress(void *target, Size expected, const void *source, Size size);

#endif
