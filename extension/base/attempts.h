/*
 * attempts.h
 *		The settings for work that fails, and what is kept of its error. attempts.sql applies them.
 */
#ifndef EVENTLOOM_ATTEMPTS_H
#define EVENTLOOM_ATTEMPTS_H

extern int attempts_allowed;
extern int attempts_first_delay; /* in milliseconds */

extern void attempts_init(void);

extern text *attempts_sqlstate(const ErrorData *error);

/* The message and the detail. They may quote a payload. */
extern text *attempts_error_text(const ErrorData *error);

#endif
