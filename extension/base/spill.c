/*
 * spill.c
 *		Bytes that are kept in memory while they are few, and then in a temporary file.
 *
 * A tuplestore can be neither cut back nor changed, and a BufFile has a single
 * buffer, which each look at an old record would write out. Here each page has
 * one slot that it can be in, and the file is opened when two pages want the same.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "storage/fd.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "base/spill.h"

#define PAGE_BYTES 8192
#define SLOTS 512

typedef struct Slot
{
	int64 page; /* -1 if it holds none */
	bool dirty;
	char bytes[PAGE_BYTES];
} Slot;

struct Spill
{
	MemoryContext memory;
	File file;		  /* -1 until it is needed */
	int64 page_count; /* each of these is in its slot or in the file */
	Slot *slots[SLOTS];
};

Spill *
spill_create(void)
{
	Spill *spill = palloc0(sizeof(Spill));

	spill->memory = CurrentMemoryContext;
	spill->file = -1;
	return spill;
}

void
spill_close(Spill *spill)
{
	if (spill->file >= 0)
		FileClose(spill->file);
	spill->file = -1;
}

/* The file must outlast the statement and the savepoint in which it is opened. */
static void
open_file(Spill *spill)
{
	ResourceOwner owner = CurrentResourceOwner;

	PrepareTempTablespaces();
	CurrentResourceOwner = TopTransactionResourceOwner;
	PG_TRY();
	{
		spill->file = OpenTemporaryFile(false);
	}
	PG_FINALLY();
	{
		CurrentResourceOwner = owner;
	}
	PG_END_TRY();
}

static void
require_whole_page(const Spill *spill, ssize_t transferred, int short_error)
{
	if (transferred == PAGE_BYTES)
		return;
	if (transferred >= 0)
		errno = short_error;
	ereport(ERROR, (errcode_for_file_access(),
					errmsg("could not use temporary file \"%s\": %m", FilePathName(spill->file))));
}

static void
evict(Spill *spill, Slot *slot)
{
	if (slot->dirty)
	{
		if (spill->file < 0)
			open_file(spill);
		require_whole_page(spill,
						   FileWrite(spill->file, slot->bytes, PAGE_BYTES, slot->page * PAGE_BYTES,
									 WAIT_EVENT_BUFFILE_WRITE),
						   ENOSPC);
	}
	slot->dirty = false;
	slot->page = -1;
}

static Slot *
find_page(Spill *spill, int64 page)
{
	Slot *slot = spill->slots[page % SLOTS];

	if (slot == NULL)
		slot = spill->slots[page % SLOTS] = MemoryContextAllocZero(spill->memory, sizeof(Slot));
	else if (slot->page == page)
		return slot;

	evict(spill, slot);
	if (page < spill->page_count)
		require_whole_page(spill,
						   FileRead(spill->file, slot->bytes, PAGE_BYTES, page * PAGE_BYTES,
									WAIT_EVENT_BUFFILE_READ),
						   EIO);
	slot->page = page;
	spill->page_count = Max(spill->page_count, page + 1);
	return slot;
}

static void
transfer(Spill *spill, uint64 position, char *bytes, Size size, bool writing)
{
	while (size > 0)
	{
		Slot *slot = find_page(spill, (int64) (position / PAGE_BYTES));
		Size start = position % PAGE_BYTES;
		Size count = Min(size, PAGE_BYTES - start);

		if (writing)
			memcpy(slot->bytes + start, bytes, count);
		else
			memcpy(bytes, slot->bytes + start, count);
		slot->dirty |= writing;
		position += count;
		bytes += count;
		size -= count;
	}
}

void
spill_write(Spill *spill, uint64 position, const void *bytes, Size size)
{
	transfer(spill, position, (char *) bytes, size, true);
}

void
spill_read(Spill *spill, uint64 position, void *bytes, Size size)
{
	transfer(spill, position, bytes, size, false);
}
