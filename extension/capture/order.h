/*
 * order.h
 *		Refuses changes that reach the capture out of order.
 */
#ifndef EVENTLOOM_ORDER_H
#define EVENTLOOM_ORDER_H

#include "capture/capture.h"

/*
 * Notes that a stream's next event replaces `old_row` by `new_row`, either of
 * which may be NULL. Raises 27000 if the stream's events would not rebuild it.
 */
extern void order_admit(const Capture *capture, const text *tenant, const text *stream,
						HeapTuple old_row, HeapTuple new_row);

/* For when rows have gone without events. */
extern void order_forget(void);

#endif
