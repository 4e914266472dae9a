/*
 * compression.c
 *		Compression with the zstd library that the server links, or else with its own pglz.
 */
#include "postgres.h"

#include "base/compression.h"

#ifdef USE_ZSTD
#define ZSTD_LEVEL 9

/* From zstd's stable interface. The server's development packages do not bring its header. */
extern size_t ZSTD_compress(void *target, size_t room, const void *source, size_t size, int level);
extern size_t ZSTD_decompress(void *target, size_t room, const void *source, size_t size);
extern unsigned ZSTD_isError(size_t result);
#endif

int
compression_pack(char *target, const char *source, int size, Compression *method)
{
#ifdef USE_ZSTD
	size_t result = ZSTD_compress(target, size, source, size, ZSTD_LEVEL);
	int used = ZSTD_isError(result) ? -1 : (int) result;

	*method = COMPRESSION_ZSTD;
#else
	int used = pglz_compress(source, size, target, PGLZ_strategy_always);

	*method = COMPRESSION_PGLZ;
#endif
	if (used >= 0)
		return used;
	*method = COMPRESSION_NONE;
	memcpy(target, source, size);
	return size;
}

bool
compression_unpack(char *target, int expected, const char *source, int size, int method)
{
	switch (method)
	{
		case COMPRESSION_NONE:
			memcpy(target, source, Min(size, expected));
			return size == expected;
		case COMPRESSION_PGLZ:
			return pglz_decompress(source, size, target, expected, true) == expected;
		case COMPRESSION_ZSTD:
#ifdef USE_ZSTD
			return ZSTD_decompress(target, expected, source, size) == (size_t) expected;
#else
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("this archive needs a server that was built with zstd"),
							errhint("Undo the archiving on such a server before you copy it.")));
#endif
	}
	return false;
}
