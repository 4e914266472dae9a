/*
 * forecast.h
 *		What can be said of a queued command before its tenant is locked.
 */
#ifndef EVENTLOOM_FORECAST_H
#define EVENTLOOM_FORECAST_H

#include "log/queue.h"

/*
 * Raises the error that storing the command after those in the queue is certain
 * to raise, or LM005 for the tenant's present state. Returns false if the command
 * is stored or queued already.
 */
extern bool forecast_command(AppendCommand *command, Forecast *forecast);

#endif
