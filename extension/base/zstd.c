/*
 * zstd.c
 *		Compression with the zstd library that the server links.
 */
#include "postgres.h"

#include "base/zstd.h"

#ifdef USE_ZSTD

/* From the library's stable interface. The server's development packages do not bring its header.
 */
extern size_t ZSTD_compress(void *target, size_t room, const void *source, size_t size, int level);
extern size_t ZSTD_decompress(void *target, size_t room, const void *source, size_t size);
extern unsigned ZSTD_isError(size_t result);

Size
zstd_compress(void *target, Size room, const void *source, Size size, int level)
{
	size_t result = ZSTD_compress(target, room, source, size, level);

	return ZSTD_isError(result) ? 0 : result;
}

bool
zstd_decompress(void *target, Size expected, const void *source, Size size)
{
	return ZSTD_decompress(target, expected, source, size) == expected;
}

#else

static bool
refuse(void)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("the archive needs a server that was built with zstd")));
}

Size
zstd_compress(void *target, Size room, const void *source, Size size, int level)
{
	return refuse();
}

bool
zstd_decompress(void *target, Size expected, const void *source, Size size)
{
	return refuse();
}

#endif
