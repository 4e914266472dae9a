/*
 * spill.h
 *		Bytes that are kept in memory while they are few, and then in a temporary file.
 */
#ifndef EVENTLOOM_SPILL_H
#define EVENTLOOM_SPILL_H

typedef struct Spill Spill;

/* It lives in the current memory context, and at most until the transaction ends. */
extern Spill *spill_create(void);

/* Before a commit. An abort removes the file by itself. */
extern void spill_close(Spill *spill);

/* Read only what has been written. A failure leaves the other bytes as they were. */
extern void spill_write(Spill *spill, uint64 position, const void *bytes, Size size);
extern void spill_read(Spill *spill, uint64 position, void *bytes, Size size);

#endif
