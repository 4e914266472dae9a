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

// At least once: after a crash, the last page comes again.
async function consume(tenant) {
  let [{ checkpoint: after }] = await query(
    "SELECT eventloom.checkpoint('mailer', 1, tenant => eventloom.set_tenant($1))", tenant);
  for (;;) {
    await query(
      "SELECT eventloom.wait_for_events($1, '5 s', tenant => eventloom.set_tenant($2))",
      after, tenant);
    const page = await query(
      'SELECT * FROM eventloom.read_log($1, tenant => eventloom.set_tenant($2))', after, tenant);
    for (const event of page) {
      console.log(event.tenant_offset, event.data.sku); // your handler goes here
    }
    if (page.length > 0) {
      const last = page.at(-1).tenant_offset;
      await query(
        "SELECT eventloom.save_checkpoint('mailer', 1, $1, $2, tenant => eventloom.set_tenant($3))",
        after, last, tenant);
      after = last;
    }
  }
}

const [command, ...values] = process.argv.slice(2);
try {
  await { add, count, consume }[command](...values);
} finally {
  await pool.end();
}
