#!/usr/bin/env node
// eventloom from node-postgres. docs/drivers.md describes the commands. Connects as PGHOST etc. say.

import { setTimeout as sleep } from 'node:timers/promises';
import pg from 'pg';

const ATTEMPTS = 10;

const pool = new pg.Pool({ max: 4 });
pool.on('error', (error) => console.error(`an idle connection broke: ${error.message}`));

async function query(sql, ...values) {
  return (await pool.query(sql, values)).rows;
}

// A timeout, a shutdown or a lost connection: the append may or may not have been stored.
function isUnanswered(error) {
  return !(error instanceof pg.DatabaseError) || /^(08|57|55P03)/.test(error.code);
}

// Every attempt carries the same command id, so at most one of them stores the event.
async function add(tenant, order, commandId, sku) {
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    try {
      const [{ version }] = await query(
        'SELECT eventloom.stream_version($1, tenant => eventloom.set_tenant($2)) AS version',
        order, tenant);
      const events = [{ type: 'ItemAdded', data: { sku } }]; // your decision goes here
      const [event] = await query(
        'SELECT * FROM eventloom.append(eventloom.set_tenant($1), $2, $3, $4, $5)',
        tenant, order, version, commandId, JSON.stringify(events));
      console.log(event.was_idempotent_replay ? 'retried' : 'stored', event.stream_version);
      return;
    } catch (error) {
      if (error.code === 'LM001') {
        console.log('conflict', error.detail);
      } else if (isUnanswered(error)) {
        console.log('no answer');
        await sleep(100 * attempt);
      } else {
        throw error;
      }
    }
  }
  throw new Error('gave up');
}

// The scope ends with the transaction, so the connection returns to the pool without one.
async function count(...tenants) {
  for (const tenant of tenants) {
    const client = await pool.connect();
    try {
      await client.query('BEGIN');
      await client.query('SELECT eventloom.set_tenant($1)', [tenant]);
      const { rows } = await client.query('SELECT count(*) FROM eventloom.events');
      await client.query('COMMIT');
      console.log(tenant, rows[0].count);
    } catch (error) {
      client.release(error); // closes the connection, and with it the transaction
      throw error;
    }
    client.release();
  }
}

// From the checkpoint on. The id of the last event shows whether it is still in the log.
async function followLog(tenant) {
  let [last] = await query(
    `SELECT saved AS tenant_offset,
            (SELECT event_id FROM eventloom.read_log(0, 1, saved, backward => true))
     FROM eventloom.checkpoint('mailer', 1, tenant => eventloom.set_tenant($1)) saved`, tenant);
  for (;;) {
    const { tenant_offset: after, event_id: afterId } = last;
    await query(
      `SELECT eventloom.wait_for_events($1, '5 s', after_event_id => $2,
                                        tenant => eventloom.set_tenant($3))`,
      after, afterId, tenant);
    const page = await query(
      'SELECT * FROM eventloom.read_log($1, after_event_id => $2, tenant => eventloom.set_tenant($3))',
      after, afterId, tenant);
    for (const event of page) {
      console.log(event.tenant_offset, event.data.sku); // your handler goes here
    }
    if (page.length > 0) {
      last = page.at(-1);
      // The wait returns at once, and undoes the save if the page has left the log.
      await query(
        `SELECT eventloom.wait_for_events(saved, '0 s', after_event_id => $1)
         FROM eventloom.save_checkpoint('mailer', 1, $2, $3, tenant => eventloom.set_tenant($4)) saved`,
        last.event_id, after, last.tenant_offset, tenant);
    }
  }
}

// At least once: after a crash, the last page comes again.
async function consume(tenant) {
  for (;;) {
    try {
      await followLog(tenant);
    } catch (error) {
      if (!['LM008', 'LM011'].includes(error.code)) { // the checkpoint or the log went back
        throw error;
      }
      console.log('rewound');
    }
  }
}

const [command, ...values] = process.argv.slice(2);
try {
  await { add, count, consume }[command](...values);
} finally {
  await pool.end();
}
